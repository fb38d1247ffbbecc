"""`specjax tune`"""

import dataclasses
import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from specjax import defaults
from specjax.cli import options, terminal

if TYPE_CHECKING:
    from specjax.measure import TuneReport


def tune(
    target: options.Target,
    source: options.PromptOptions,
    decoding: options.DecodingOptions,
    draft: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A draft to try. Repeatable.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = defaults.TIMED_TOKENS,
    batch_size: options.BatchSize = 1,
    dtype: options.Dtype = "bfloat16",
    quantize: options.Quantize = "none",
    kernel: options.Kernel = "auto",
    tokenizer: options.TokenizerName = None,
    mesh: options.Mesh = None,
    json: options.Json = False,
) -> None:
    """Find the fastest draft and settings, on built-in prompts if given none."""
    from specjax import measure

    settings = decoding.settings(max_new_tokens)
    report = measure.tune(
        target,
        draft or (),
        source.requests(settings),
        batch_size=batch_size,
        dtype=dtype,
        quantize=quantize,
        kernel=kernel,
        tokenizer=tokenizer,
        mesh=mesh,
        **vars(settings),
    )
    if json:
        terminal.print_json(report.settings | dataclasses.asdict(report))
    else:
        _print_report(report)


def _print_report(report: "TuneReport") -> None:
    rows = [
        (
            terminal.printable(shlex.join(one.args)),
            f"{one.total_speedup:.2f}x",
            f"{one.speedup:.2f}x",
            "{:.2f} to {:.2f}".format(*one.speedup_interval) if one.speedup_interval else "",
            f"{one.tokens_per_round:.2f}",
            f"{one.extra_memory_bytes / 1e6:.0f} MB",
        )
        for one in report.candidates
    ]
    header = ("", "with prefill", "decoding", "95%", "tokens per round", "extra memory")
    terminal.print_table(header, rows)
    print(f"\nRun on {report.hardware}; {report.kernel}")
    print(f"Use: {terminal.printable(shlex.join(report.args))}")
