"""`specjax bench`: the speed-up of speculative decoding over plain decoding."""

import logging
import os
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from specjax import cluster, defaults
from specjax.cli import options, terminal
from specjax.options.fields import OptionSet
from specjax.options.loading import LoadOptions
from specjax.settings import GUIDING, Settings

if TYPE_CHECKING:
    from specjax.measure import BenchReport

logger = logging.getLogger(__name__)

CHECKED = 16  # The most prompts that a report's check uses.
_LATENCIES = {
    "ms_per_token": "ms per token, decoding",
    "total_ms_per_token": "ms per token, with prefill",
    "ttft_ms": "ms to the first token, median",
    "between_tokens_ms": "ms between tokens, median",
    "between_tokens_p90_ms": "ms between tokens, 90th percentile",
    "ms_per_round": "ms per round",
    "compile_s": "seconds compiling",
}


def bench(
    pair: options.Pair,
    source: options.PromptOptions,
    loading: Annotated[
        LoadOptions, OptionSet(LoadOptions, without=["prefix_cache_mb"], batch_size=1)
    ],
    settings: Annotated[
        Settings, OptionSet(Settings, without=GUIDING, max_new_tokens=defaults.TIMED_TOKENS)
    ],
    repeats: Annotated[int, options.whole(help="How many times to decode the prompts.")] = 1,
    report: Annotated[
        str | None,
        Option(metavar="FILE", help="Also check, and write an HTML page with sample outputs."),
    ] = None,
    json: options.Json = False,
    profile: options.Profile = None,
) -> None:
    """Time plain and speculative decoding in turns. Without prompts, built-in ones are used."""
    from specjax import measure
    from specjax.measure import page
    from specjax.measure.requests import requests_or_samples
    from specjax.system.locations import as_path, write_atomically

    requests = source.requests(settings)
    if report is not None:
        cluster.on_leader(lambda: page.require_free(report))
    engine = pair.load(loading)
    with options.profiling(profile):
        timed = measure.bench(engine, requests, repeats=repeats, **vars(settings))
    (terminal.print_json if json else _print_report)(timed)
    if report is None:
        return
    some = requests_or_samples(engine, requests, settings, warn_if_no_draft=False)[:CHECKED]
    batched = engine.replace(batch_size=max(engine.batch_size, defaults.BATCH_SIZE))
    checked = measure.check(batched, some)
    title = " with ".join(os.path.basename(name.rstrip("/")) for name in vars(pair).values())
    html = page.page(title, engine, some, timed, checked)
    cluster.on_leader(lambda: write_atomically(as_path(report), html))
    logger.info("The report is in %s", report)
    if not checked.passed:
        logger.error("The check failed; the report says how")
        raise typer.Exit(1)


def _print_report(report: "BenchReport") -> None:
    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    sides = (vars(report.plain), vars(report.speculative))
    rows = [(label, *(cell(side[name]) for side in sides)) for name, label in _LATENCIES.items()]
    terminal.print_table(("", "plain", "speculative"), rows)
    print()
    interval = report.speedup_interval
    spread = f" (95%: {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    limit = "auto, up to" if report.auto else "="
    figures = {
        "speed-up, decoding": f"{report.speedup:.2f}x{spread}",
        "  predicted from pass costs": f"{report.predicted_speedup:.2f}x",
        "  predicted by Theorem 3.8": f"{report.theorem_speedup:.2f}x",
        "speed-up, with prefill": f"{report.total_speedup:.2f}x",
        "tokens per round": f"{report.tokens_per_round:.2f} at K {limit} {report.k}",
        "drafted per round": f"{report.drafted_per_round:.2f} of at most {report.draft_size}",
        "alpha": f"{report.alpha:.3f}",
        "draft step (c)": f"{report.c:.3f} target steps",
        "verifying pass": f"{report.verify_cost:.2f} target steps",
        "identical outputs": f"{report.identical * report.prompts:.0f} of {report.prompts}",
        "peak memory": f"{report.peak_memory_bytes / 1e9:.2f} GB",
        "run on": f"{report.hardware}; {report.kernel}; batch {report.batch_size}",
    }
    if report.mesh:
        figures["mesh"] = ",".join(f"{axis}={size}" for axis, size in report.mesh.items())
    terminal.print_table(None, list(figures.items()))
