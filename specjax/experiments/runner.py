"""Runs a config's unfinished cells, and reports on all that are finished."""

import functools
import gc
import itertools
import json
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from specjax import cluster
from specjax.checkpoints.kernel_choice import choose_backend
from specjax.experiments import cell_inputs, measurement, replayed
from specjax.experiments.builders import checked
from specjax.experiments.commit import current_commit
from specjax.experiments.plan import Cell, Part, all_cells, chosen_cells
from specjax.experiments.provenance import provenance
from specjax.experiments.report import summarise, write_report
from specjax.experiments.results import Summary
from specjax.experiments.study_inputs import StudyInputs
from specjax.experiments.trainings import opening_in, outlining, run_training, task_of
from specjax.experiments.undigested import Evidence
from specjax.experiments.workdir import Json, Workdir
from specjax.factory.meshes import make_mesh
from specjax.kernels import describe_kernel, kernel_name
from specjax.system.interrupts import passing_interrupts
from specjax.system.locations import Location
from specjax.system.progress import heading, progress
from specjax.tasks import Task

# No cell depends on these.
_MAY_CHANGE = ("only", "scoring_batch_size", "allow_unconfined_code", "estimate_for")
Work = dict[Cell, list[Part]]


@passing_interrupts()
def run(config: ConfigDict, folder: Location, tasks: Mapping[str, Task] | None = None) -> Summary:
    """Runs the chosen cells that are not finished, and writes the summary, tables and plots.

    With several hosts, each of them runs every cell. Only trainings need all of them to reach the
    folder.

    Args:
        config: The experiment, as `builders.experiment` makes it.
        folder: A new work folder, or one that this config made. The config may since have gained
            studies, drafts, draft lengths, temperatures or batch sizes.
        tasks: Tasks that are in memory, by the names that the config's studies give them.

    Returns:
        The figures of every finished cell that the config has.

    Raises:
        InputError: The config is wrong, or the folder was made by another config or from other
            inputs.
    """
    commit = current_commit()  # Now: the checkout may move on during a long run.
    config = checked(config)
    chosen = chosen_cells(config)
    resolved = {name: value for name, value in config.to_dict().items() if name not in _MAY_CHANGE}
    cluster.require_same(json.dumps(config.to_dict() | {"data_dir": ""}, sort_keys=True), "configs")

    with Workdir(folder, resolved) as work:
        planned, opened = all_cells(config), opening_in(config, work.path)
        inputs_of = functools.partial(StudyInputs, config, tasks=tasks)
        begun = cluster.on_leader(lambda: [bool(work.files_of(cell)) for cell in planned])
        done = itertools.compress(planned, begun)
        for (trains, name), cells in itertools.groupby(done, _owner):
            with progress(f"Checking the inputs of {name}"):
                inputs = None if trains else inputs_of(config.studies[name], opened)
                _require_current(list(cells), inputs, config, work)
            del inputs
            gc.collect()

        lacking = cluster.on_leader(lambda: [work.lacking(cell, config) for cell in chosen])
        waiting = {c: list(map(tuple, own)) for c, own in zip(chosen, lacking, strict=True) if own}
        titles = {cell: f"{cell.name} ({n} of {len(waiting)})" for n, cell in enumerate(waiting, 1)}
        to_train = [cell for cell in waiting if cell.kind == "training"]
        names = dict.fromkeys(cell.study for cell in waiting if cell.kind != "training")
        for name in names if to_train else ():  # Finds a study's faults before hours of training.
            inputs_of(config.studies[name], outlining(config))
        for cell in to_train[1:]:
            task_of(config, cell.study)
        for cell in to_train:
            with heading(titles[cell]):
                _train(cell, config, work, commit)
            gc.collect()
        studies = {name: inputs_of(config.studies[name], opened) for name in names}
        for name in names:
            own = {cell: parts for cell, parts in waiting.items() if _owner(cell) == (False, name)}
            _run_cells(own, titles, studies.pop(name), work, commit)
            gc.collect()  # Frees this study's weights before the next one's are loaded.

        def report() -> Json:
            write_report(summary := summarise(config, resolved, work), work.path)
            return vars(summary)

        return Summary(**cluster.on_leader(report))


def _owner(cell: Cell) -> tuple[bool, str]:
    """A study and a training may have the same name."""
    return cell.kind == "training", cell.study


def _require_current(
    cells: Sequence[Cell], inputs: StudyInputs | None, config: ConfigDict, work: Workdir
) -> None:
    """Refuses the finished cells of one study, or of a training, if their inputs have changed."""
    if inputs is None:
        name, opened = cells[0].study, opening_in(config, work.path)
        known = functools.partial(Evidence.of_training, config.trainings[name], opened)
        digests = {cells[0]: cell_inputs.of_training(config, name, opened)}
    else:
        known = functools.partial(Evidence.of_study, inputs)
        digests = cell_inputs.of_study(inputs, {cell: cell.parts(config) for cell in cells})
    cluster.on_leader(lambda: cell_inputs.require_current(work, digests, functools.cache(known)))


def _train(cell: Cell, config: ConfigDict, work: Workdir, commit: str | None) -> None:
    digests = cell_inputs.of_training(config, cell.study, opening_in(config, work.path))
    result, checkpoints = run_training(config, cell.study, work.path)
    backend = choose_backend(config.kernel, config.dtype, make_mesh(config.mesh or None))
    result |= {
        "inputs": digests,
        "provenance": provenance(checkpoints, kernel_name(backend), commit),
    }
    cluster.on_leader(lambda: work.save_parts(cell, [()], result))


def _run_cells(
    waiting: Work, titles: dict[Cell, str], inputs: StudyInputs, work: Workdir, commit: str | None
) -> None:
    def earlier(cell: Cell) -> Json:
        results = cluster.on_leader(lambda: work.results_of(cell))
        return {key: [row for one in results for row in one[key]] for key in ("figures", "outputs")}

    def job_of(cell: Cell) -> object:
        """Agreement cells that lack the same drafts are decoded together, from one prefill."""
        return waiting[cell] if cell.kind == "agreement" else cell

    # All digests are taken before the first cell, as a file may be edited during a long run.
    digests = cell_inputs.of_study(inputs, waiting)
    for _, group in itertools.groupby(waiting, job_of):
        cells = list(group)
        parts = waiting[first := cells[0]]
        with heading(titles[first]):
            if first.kind == "agreement":
                labels, temperatures = [label for (label,) in parts], [c.temperature for c in cells]
                results = replayed.agreement_cells(inputs, labels, temperatures)
            else:
                results = [measurement.measure(first, parts, inputs, earlier)]
        kernel = describe_kernel(inputs.plain.target)
        for cell, result in zip(cells, results, strict=True):
            result |= {"inputs": digests[cell], "sources_cut": inputs.sources_cut()}
            result["provenance"] = provenance(inputs.models.checkpoints, kernel, commit)
            cluster.on_leader(functools.partial(work.save_parts, cell, parts, result))
