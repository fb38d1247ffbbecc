"""`--plan`: compiles a config's largest programs for its topology, and says whether they fit."""

from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from specjax.checkpoints import ByteTokenizer
from specjax.checkpoints.fill import bytes_per_device
from specjax.engine.packing import Shape, shape_for
from specjax.errors import InputError
from specjax.experiments.config_fields import models_of, recipe_of
from specjax.experiments.plan import chosen_cells
from specjax.experiments.shapes import open_shape
from specjax.experiments.study_models import StudyModels
from specjax.experiments.trainings import outlining
from specjax.experiments.workdir import Json
from specjax.factory.meshes import make_mesh
from specjax.measure.replay import compile_overlaps
from specjax.models.speech import SPEECH_PROMPT_TOKENS
from specjax.planning import compiled
from specjax.planning.hardware import Topology
from specjax.planning.training import training_memory
from specjax.system.progress import progress

UNLIMITED_SOURCE_TOKENS = 448  # Assumed for a task that sets no limit.
WORDING_TOKENS = 64  # Assumed for the instructions around each source.


def check_fit(config: ConfigDict) -> list[Json]:
    """Compiles each chosen training and study, and returns a table's row for each one's memory."""
    if not config.topology:
        raise InputError("this config names no topology; set one, as in --config.topology=v4:2x2x1")
    topology = Topology.parse(config.topology)
    topology.mesh_shape(config.mesh or "model=1")
    devices = topology.devices()
    capacity = topology.capacity(devices)
    lines = []
    for name, trains in dict.fromkeys(
        (c.study, c.kind == "training") for c in chosen_cells(config)
    ):
        try:
            with progress(f"Compiling the {'training' if trains else 'study'} {name}"):
                if trains:
                    needed: int | None = _bytes_to_train(config, name, devices)
                else:
                    needed = _bytes_needed(config, name, devices, capacity)
        except jax.errors.JaxRuntimeError as error:
            if not compiled.is_out_of_memory(error):
                raise
            needed = None
        lines.append(
            {
                "Training" if trains else "Study": name,
                "GB per device": "too many" if needed is None else needed / 1e9,
                "Of": capacity / 1e9,
                "Fits": needed is not None and needed <= capacity,
            }
        )
    return lines


def _bytes_to_train(config: ConfigDict, name: str, devices: Sequence[jax.Device]) -> int:
    entry, opened = config.trainings[name], outlining(config, open_shape)
    return training_memory(
        opened(entry.target).config,
        opened(f"trained/{name}").config,
        recipe_of(entry),
        make_mesh(config.mesh or None, devices),
        (_prompt_tokens(entry.task), entry.max_new_tokens),
        config.dtype,
        config.draft_sharding,
        has_teacher=recipe_of(entry).has_teacher(bool(entry.draft)),
    )


def _bytes_needed(
    config: ConfigDict, name: str, devices: Sequence[jax.Device], capacity: int
) -> int:
    """Memory grows with K and the batch, so each draft is compiled at the largest of both."""
    study = config.studies[name]
    models = StudyModels(config, study, lambda: ["a"], outlining(config, open_shape), devices)
    models.loader.tokenizer = ByteTokenizer()  # Neither it nor the counted text changes a shape.
    plain, groups = models.plain, models.plain.runner.partitioning.row_groups
    timed = study.batch_sizes if study.timed else ()
    shape = _shape(study, max(*timed, config.scoring_batch_size if study.scored else 1, 1), groups)
    ks = {label: (*draft.ks, *draft.sampled_ks) for label, draft in study.drafts.items()}
    engines = {label: models.engine(label, max(ks[label])) for label in ks if ks[label]}

    # A study keeps all its models loaded, whichever a program uses.
    weights = bytes_per_device(list(map(models.model, models_of(study))))
    if weights > capacity:
        return weights

    programs, timers = [], 0
    for label, engine in engines.items() or [("", plain)]:
        start, run, state = engine.runner.compile(shape)
        programs += [start, run]
        # Each K keeps a state of the smallest batch, to time its passes on.
        timers += len(ks.get(label, ())) * bytes_per_device(state) * groups // shape.batch
    if study.scored:
        drafters: list = [models.engine(label, 1).drafter for label in ks]
        programs += compile_overlaps(plain, drafters, shape)
    return weights + timers + compiled.memory_beside_weights(*programs)


def _shape(study: ConfigDict, rows: int, row_groups: int) -> Shape:
    return shape_for(rows, _prompt_tokens(study.task), study.max_new_tokens, rows, row_groups)


def _prompt_tokens(task: ConfigDict) -> int:
    if task.name == "speech":
        return SPEECH_PROMPT_TOKENS
    sources = 1 + (task.shots if task.style == "few_shot" else 0)
    return sources * ((task.max_source_tokens or UNLIMITED_SOURCE_TOKENS) + WORDING_TOKENS)
