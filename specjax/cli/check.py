"""`specjax check`"""

from typing import TYPE_CHECKING, Annotated

import typer

from specjax import defaults
from specjax.cli import options, terminal

if TYPE_CHECKING:
    from specjax.measure import CheckReport


def check(
    model: options.ModelOptions,
    source: options.PromptOptions,
    decoding: options.DecodingOptions,
    max_new_tokens: options.MaxNewTokens = 32,
    batch_size: options.BatchSize = defaults.BATCH_SIZE,
    sampled_tokens: Annotated[
        int, options.whole(help="Tokens to sample; more find smaller biases.")
    ] = defaults.CHECK_SAMPLED_TOKENS,
    json: options.Json = False,
) -> None:
    """Test that this pair and these settings are lossless. Exits 1 if not."""
    from specjax import measure

    settings = decoding.settings(max_new_tokens)
    requests = source.requests(settings)
    engine = model.load(batch_size)
    report = measure.check(engine, requests, sampled_tokens=sampled_tokens, **vars(settings))
    (terminal.print_json if json else _print_report)(report)
    if not report.passed:
        raise typer.Exit(1)


def _print_report(report: "CheckReport") -> None:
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
        f"Kernel: {report.kernel}"
    )
