"""From a work folder's cells to its summary, tables and figures."""

import contextlib
import io
import logging

from ml_collections import ConfigDict

from specjax.experiments import frames, tables
from specjax.experiments.plan import all_cells
from specjax.experiments.plots import PLOTS, style
from specjax.experiments.projection import projecting
from specjax.experiments.results import Summary, without_paths
from specjax.experiments.trainings import opening_in
from specjax.experiments.workdir import Json, Workdir, save
from specjax.system.locations import Location, as_path, write_atomically
from specjax.system.progress import progress

logger = logging.getLogger(__name__)


def summarise(config: ConfigDict, resolved: Json, work: Workdir) -> Summary:
    """Gathers the figures that the config asks for. `resolved` is the config as it is stored."""
    kinds = ("training", "timing", "plain", "alpha", "speculative")
    figures: dict[str, list[Json]] = {kind: [] for kind in kinds}
    sources, cuts, machines, missing = list[Json](), dict[str, Json](), set[str](), 0
    for cell in all_cells(config):
        results, wanted = work.results_of(cell), cell.parts(config)
        rows = {p: row for r in results for p, row in zip(r["parts"], r["figures"], strict=False)}
        figures.get(cell.kind, []).extend(rows[part] for part in wanted if part in rows)
        missing += not set(wanted) <= {part for result in results for part in result["parts"]}
        for result in results:
            if "sources_cut" in result:
                cuts[cell.name if cell.kind == "training" else cell.study] = result["sources_cut"]
            machines |= {result["provenance"]["hardware"]} if cell.kind == "timing" else set()
            if result["provenance"] not in sources:
                sources.append(result["provenance"])
    if config.estimate_for:
        figures["timing"] = list(
            map(projecting(config, opening_in(config, work.path)), figures["timing"])
        )
        if not any("estimated" in row for row in figures["timing"]):
            logger.warning("Nothing is estimated: only a chain from a whole draft model can be")
    shareable = {name: value for name, value in resolved.items() if name != "data_dir"}
    content = {"config": shareable, "provenance": sources, **figures, "sources_cut": cuts}
    return Summary(**without_paths(content), cells_missing=missing, timed_on=sorted(machines))


def write_report(summary: Summary, folder: Location) -> None:
    """Writes the summary, tables and figures. They hold no text of any data set."""
    path = as_path(folder)
    save(path / "summary.json", vars(summary))
    write_atomically(path / "results.md", tables.markdown(summary))
    write_atomically(path / "results.csv", frames.csv(summary))
    write_atomically(path / "results.tex", frames.latex(summary))
    with progress("Drawing figures", len(PLOTS)) as advance:
        for name, plot in PLOTS.items():
            figure = plot(summary)
            for file in (path / f"{name}.pdf", path / f"{name}.png"):
                if figure is not None:
                    style.save(figure, picture := io.BytesIO(), file.suffix[1:])
                    write_atomically(file, picture.getvalue())
                elif file.exists():  # It shows cells that the config no longer has.
                    with contextlib.suppress(OSError):
                        file.unlink()
            advance(1)
