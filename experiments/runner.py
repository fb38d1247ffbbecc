"""Runs a config's unfinished cells, and reports on all that are finished."""

import gc
import io
import re
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from experiments import cells, tables
from experiments.materials import Materials
from experiments.plan import Cell, plan
from experiments.plots import PLOTS
from experiments.progress import showing_progress
from experiments.provenance import current_commit, provenance
from experiments.results import Summary
from experiments.workdir import Json, Workdir, load, save, write_atomically
from specjax import InputError

_FREE = ("only", "scoring_batch_size")  # These decide no result, so a rerun may change them.


def run(config: ConfigDict, folder: Path) -> Summary:
    commit = current_commit()  # Now: the checkout may move on during a long run.
    planned = plan(config)
    try:
        chosen = [cell for cell in planned if re.search(config.only, cell.name)]
    except re.error as error:
        raise InputError(f"only must be a regular expression: {error}") from error
    if not chosen:
        raise InputError(
            f"there is no cell to run; the config has: {', '.join(c.name for c in planned)}"
        )
    needed = {cell.needs for cell in chosen}
    resolved = {name: value for name, value in config.to_dict().items() if name not in _FREE}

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
            _run_cell(
                cell, f"{cell.name} ({index} of {len(waiting)})", studies[cell.study], work, commit
            )
            if all(later.study != cell.study for later in waiting[index:]):
                del studies[cell.study]
                gc.collect()  # Frees this study's weights before the next one's are loaded.
        return _report(resolved, planned, work)


def _run_cell(
    cell: Cell, title: str, materials: Materials, work: Workdir, commit: str | None
) -> None:
    with showing_progress(title) as advance:
        result = cells.measure(
            cell, materials, lambda other: load(work.cell_file(other.name)), advance
        )
        save(work.cell_file(cell.name), result | {"provenance": provenance(materials, commit)})


def _report(config: Json, planned: Sequence[Cell], work: Workdir) -> Summary:
    figures: dict[str, list[Json]] = {"timing": [], "plain": [], "alpha": [], "speculative": []}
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
