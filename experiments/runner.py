"""Runs a config's unfinished cells, and reports on all that are finished."""

import gc
import io
import re
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from experiments import cells, tables
from experiments.materials import Materials
from experiments.plan import Cell, plan
from experiments.plots import PLOTS
from experiments.provenance import provenance
from experiments.results import Summary
from experiments.workdir import Json, Workdir, load, save, write_atomically
from specjax import InputError


def run(config: ConfigDict, folder: Path) -> Summary:
    planned = plan(config)
    try:
        chosen = [cell for cell in planned if re.search(config.only, cell.name)]
    except re.error as error:
        raise InputError(f"only must be a regular expression: {error}") from error
    if not chosen:
        raise InputError(
            f"there is no cell to run; the config has: {', '.join(c.name for c in planned)}"
        )
    needed = {Cell("plain", c.study, c.temperature) for c in chosen if c.kind == "quality"}
    resolved = {name: value for name, value in config.to_dict().items() if name != "only"}

    with Workdir(folder, resolved) as work:
        waiting = [
            c
            for c in planned
            if (c in chosen or c in needed) and not work.cell_file(c.name).exists()
        ]
        studies = {
            name: Materials(config, config.studies[name])
            for name in dict.fromkeys(c.study for c in waiting)
        }
        for index, cell in enumerate(waiting, 1):
            _run_cell(cell, f"{cell.name} ({index} of {len(waiting)})", studies[cell.study], work)
            if all(later.study != cell.study for later in waiting[index:]):
                del studies[cell.study]
                gc.collect()  # Frees this study's weights before the next one's are loaded.
        return _report(resolved, planned, work)


def _run_cell(cell: Cell, title: str, materials: Materials, work: Workdir) -> None:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    # Redrawn only between batches, so that it takes no time from what is timed.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task(title, total=1)
        result = cells.measure(
            cell,
            materials,
            lambda earlier: load(work.cell_file(earlier.name)),
            lambda share: progress.update(bar, advance=share, refresh=True),
        )
        save(work.cell_file(cell.name), result | {"provenance": provenance(materials)})
        progress.update(bar, completed=1)


def _report(config: Json, planned: Sequence[Cell], work: Workdir) -> Summary:
    figures: dict[str, list[Json]] = {"timing": [], "plain": [], "quality": []}
    sources: list[Json] = []
    finished = [cell for cell in planned if work.cell_file(cell.name).exists()]
    for cell in finished:
        result = load(work.cell_file(cell.name))
        figures[cell.kind] += result["figures"]
        if result["provenance"] not in sources:
            sources.append(result["provenance"])
    shareable = {name: value for name, value in config.items() if name != "data_dir"}
    summary = Summary(shareable, sources, **figures, cells_missing=len(planned) - len(finished))
    save(work.path / "summary.json", vars(summary))
    write_atomically(work.path / "results.md", tables.markdown(summary))
    for name, plot in PLOTS.items():
        if (figure := plot(summary)) is not None:
            figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
            write_atomically(work.path / f"{name}.png", picture.getvalue())
    return summary
