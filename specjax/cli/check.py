"""`specjax check`: a test that speculation preserves the target's distribution."""

from typing import TYPE_CHECKING, Annotated

import typer

from specjax import defaults
from specjax.cli import options, terminal
from specjax.options.fields import OptionSet
from specjax.options.loading import LoadOptions
from specjax.settings import GUIDING, Settings

if TYPE_CHECKING:
    from specjax.measure import CheckReport


def check(
    pair: options.Pair,
    source: options.PromptOptions,
    loading: Annotated[LoadOptions, OptionSet(LoadOptions, without=["prefix_cache_mb"])],
    settings: Annotated[Settings, OptionSet(Settings, without=GUIDING, max_new_tokens=32)],
    sampled_tokens: Annotated[
        int, options.whole(help="How many tokens to sample. More of them reveal a smaller bias.")
    ] = defaults.CHECK_SAMPLED_TOKENS,
    json: options.Json = False,
) -> None:
    """Test that decoding is lossless with these models and settings. The status is 1 if not."""
    from specjax import measure

    requests = source.requests(settings)
    engine = pair.load(loading)
    report = measure.check(engine, requests, sampled_tokens=sampled_tokens, **vars(settings))
    (terminal.print_json if json else _print_report)(report)
    if not report.passed:
        raise typer.Exit(1)


def _print_report(report: "CheckReport") -> None:
    from specjax.measure.verdict import verdict

    def word(passed: bool) -> str:
        return "passed" if passed else "FAILED"

    greedy, sampling = report.greedy, report.sampling
    print(
        f"Greedy {word(greedy.passed)}: {greedy.identical} of {greedy.prompts} outputs equal plain "
        f"decoding, {greedy.near_ties} differ by a near-tie, {greedy.faults} are faulty.\n"
        f"Sampling {word(sampling.passed)}: {sampling.tokens} tokens at temperature "
        f"{sampling.temperature:g}, {sampling.impossible_tokens} of them impossible; "
        f"p = {sampling.rank_p_value:.3g} for their ranks and {sampling.lean_p_value:.3g} for "
        f"leaning to the draft (below {sampling.threshold:g} fails).\n"
        f"Kernel: {report.kernel}\n"
    )
    terminal.print_wrapped(verdict(report))
