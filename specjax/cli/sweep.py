"""`specjax sweep`: the speed-up of every draft at every K."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specjax.cli import options, terminal
from specjax.errors import InputError
from specjax.options.fields import OptionSet
from specjax.options.loading import SWEEP, LoadOptions
from specjax.settings import GUIDING, Settings

if TYPE_CHECKING:
    from specjax.experiments.results import Summary

_SETTINGS = OptionSet(Settings, without=["temperature", *GUIDING])


def sweep(
    target: options.Target,
    draft: Annotated[list[str], Option(metavar="SPEC", help="A draft to measure. Repeatable.")],
    source: options.PromptOptions,
    loading: Annotated[LoadOptions, SWEEP],
    settings: Annotated[Settings, _SETTINGS],
    output: Annotated[
        str | None,
        Option(metavar="DIR", help="A folder for figures and tables: a new one, or one to add to."),
    ] = None,
    max_k: Annotated[int, options.whole(help="The greatest draft length.")] = 10,
    temperature: Annotated[
        list[str] | None, options.real(help="0, the default, is greedy decoding. Repeatable.")
    ] = None,
    topology: Annotated[
        str | None, Option(metavar="NAME", help="Also estimate for devices such as h100.")
    ] = None,
    confirm: Annotated[
        int, options.whole(help="How many prompts confirm each draft's best K in a real run.")
    ] = 8,
    json: options.Json = False,
) -> None:
    """Measure each draft at every K, from one decoding. Without prompts, built-in ones are used."""
    from specjax.experiments.sweep import labelled, sweep, without_temperature

    temperatures: Any = temperature or [0.0]
    requests = source.requests(settings.replace(temperature=temperatures[0]))
    if source.input and not requests:
        raise InputError(f"{source.input} holds no prompts")
    summary = sweep(
        target,
        draft,
        without_temperature(requests, temperatures[0]),
        output=output,
        max_k=max_k,
        temperature=temperatures,
        topology=topology,
        confirm=confirm,
        name=os.path.basename(source.input or "").strip("-") or "the prompts",
        **SWEEP.select(vars(loading)),
        **_SETTINGS.select(vars(settings)),
    )
    if json:
        _print_json(summary, labelled(draft, output))
        return
    _print_tables(summary)
    if output:
        print(terminal.printable(f"The figures and tables are in {output}"))


def _print_json(summary: "Summary", names: dict[str, str]) -> None:
    from specjax.experiments.frames import to_frame

    frame = to_frame(summary).drop(columns=["study", "task"])
    order = {label: at for at, label in enumerate(names)}
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    rows.sort(key=lambda row: order[row["draft"]])
    cells = [row | {"draft": names[row["draft"]]} for row in rows]
    terminal.print_json({"cells": cells, "hardware": summary.hardware})


def _print_tables(summary: "Summary") -> None:
    from specjax.experiments import naming
    from specjax.experiments.results import grouped

    for rows in grouped(summary.timing, "draft", "temperature").values():
        first, name = rows[0], terminal.printable(naming.draft_name(summary, rows[0]))
        about = [f"temperature {first['temperature']:g}", naming.basis(first)]
        if (alpha := summary.alpha_of(first)) is not None:
            about += [f"alpha {alpha:.2f}", f"c {first['c']:.3f}"]
        print(f"{name}: {', '.join(about)}")
        header = ["K", "tokens per round", "speed-up", "95%"]
        header += [f"estimated: {first['estimated']['topology']}"] if "estimated" in first else []
        terminal.print_table(header, [_line(row) for row in rows])
        for row in (row for row in rows if "confirmed" in row):
            real = row["confirmed"]
            print(
                f"A real run at K = {row['k']} on {real['prompts']} prompts gave "
                f"{real['speedup']:.2f}x; replaying them gives {real['replayed_speedup']:.2f}x"
            )
        print()


def _line(row: dict[str, Any]) -> list[str]:
    line = [str(row["k"]), f"{row['tokens_per_round']:.2f}", f"{row['speedup']:.2f}x"]
    line.append(terminal.interval(row["speedup_interval"]))
    return line + ([f"{row['estimated']['speedup']:.2f}x"] if "estimated" in row else [])
