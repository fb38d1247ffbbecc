"""`specjax tune`: a search for the fastest draft and options."""

import dataclasses
import re
import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specjax import defaults
from specjax.cli import options, terminal
from specjax.options.fields import OptionSet
from specjax.options.loading import TUNE, LoadOptions
from specjax.settings import GUIDING, Settings

if TYPE_CHECKING:
    from specjax.measure import TuneReport

_SETTINGS = OptionSet(Settings, without=GUIDING, max_new_tokens=defaults.TIMED_TOKENS)


def tune(
    target: options.Target,
    source: options.PromptOptions,
    loading: Annotated[LoadOptions, TUNE],
    settings: Annotated[Settings, _SETTINGS],
    draft: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A draft to try. Repeatable.")
    ] = None,
    minutes: Annotated[
        float, options.real(help="The time budget. With more, more long shots are tried.")
    ] = defaults.TUNE_MINUTES,
    json: options.Json = False,
) -> None:
    """Find the fastest draft and options. Without prompts, built-in ones are used."""
    from specjax import measure

    keywords = TUNE.select(vars(loading)) | _SETTINGS.select(vars(settings)) | {"minutes": minutes}
    report = measure.tune(target, draft or (), source.requests(settings), **keywords)
    if json:
        terminal.print_json(report.settings | dataclasses.asdict(report))
    else:
        _print_report(report)


def _print_report(report: "TuneReport") -> None:
    from specjax.measure.shortlist import as_arguments

    rows = [
        (
            _short(one.settings) + " *" * (not one.same_text),
            f"{one.total_speedup:.2f}x",
            f"{one.speedup:.2f}x",
            "{:.2f}-{:.2f}".format(*one.speedup_interval) if one.speedup_interval else "",
            f"{one.tokens_per_round:.2f}",
            f"{one.extra_memory_bytes / 1e6:.0f}",
        )
        for one in report.candidates
    ]
    header = ("", "with\nprefill", "decoding", "95%", "tokens\na round", "extra\nMB")
    terminal.print_table(header, rows, most_columns=80)
    if report.skipped:
        print("\nNot timed; more --minutes would try these too:")
    for one in report.skipped:
        terminal.print_wrapped(f"- {_short(one['settings'])}: {one['reason']}", indent=2)
    print()
    terminal.print_wrapped(f"Run on {report.hardware}; {report.kernel}")
    if (gain := report.other_text_gain) is not None:
        other = next(one for one in report.candidates if not one.same_text)
        flags = shlex.join(as_arguments(other.settings))
        outcome = f"give {gain:.2f} times the speed, with {flags}" if gain > 1 else "gain nothing"
        terminal.print_wrapped(
            f"* A seed gives other text than in plain decoding. Allowing that would {outcome}", 2
        )
    print(f"Use: {terminal.printable(shlex.join(report.args))}")


def _short(settings: dict[str, Any]) -> str:
    """Names a way to draft without the model's owner or folder, and without `--k auto`."""
    name = re.sub(r"^(lookup\+)?.*/", r"\1", settings["draft"].rstrip("/"))
    shown = (
        f"{k.replace('_', '-')} {v}" for k, v in settings.items() if k != "draft" and v != "auto"
    )
    return terminal.printable(", ".join([name, *shown]))
