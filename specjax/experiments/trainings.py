"""A config's trainings. Each makes the folder `trained/NAME`, which other fields then name."""

import dataclasses
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from specjax import training
from specjax.checkpoints import Checkpoint, open_checkpoint
from specjax.checkpoints.published_heads import open_draft
from specjax.experiments.config_fields import (
    method_options_of,
    model_options_of,
    models_of,
    recipe_of,
    trained_in,
    training_settings_of,
)
from specjax.experiments.tasks import count_cut, load_configured_task, requests_of
from specjax.experiments.workdir import Json
from specjax.factory.loading import tokenizer_for
from specjax.tasks import Task
from specjax.training.starts import initial_checkpoint

Open = Callable[[str], Checkpoint]
OpenShape = Callable[[str, Checkpoint | None], Checkpoint]  # It also gets a draft's target.


def opening_in(config: ConfigDict, folder: epath.Path) -> Open:
    """Returns a function that opens a model by name, and finds `trained/NAME` in `folder`."""

    def opened(name: str) -> Checkpoint:
        if trained_in(name) is None:
            target = target_of(config, name)
            return open_draft(name, opened(target)) if target else open_checkpoint(name)
        return dataclasses.replace(open_checkpoint(folder / name), name=name)

    return opened


def target_of(config: ConfigDict, name: str) -> str | None:
    """Returns a target that the model drafts for, since a published drafter is read for one."""
    pairs = [(one.target, models_of(one)) for one in config.studies.values()]
    pairs += [(one.target, [one.draft]) for one in config.trainings.values()]
    is_target = any(name == target for target, _ in pairs)
    return None if is_target else next((target for target, used in pairs if name in used), None)


def outlining(config: ConfigDict, open_shape: OpenShape | None = None) -> Open:
    """Returns a function that opens a model by name, for checks and plans before any training.

    For `trained/NAME` it gives the training's initial checkpoint, which has the result's shape. A
    plan passes `open_shape` to open the other models, and then no tokenizer is fetched.
    """

    def opened(name: str) -> Checkpoint:
        if (own := trained_in(name)) is None:
            served = opened(named) if (named := target_of(config, name)) else None
            if open_shape:
                return open_shape(name, served)
            return open_draft(name, served) if served else open_checkpoint(name)
        entry = config.trainings[own]
        target, draft = opened(entry.target), opened(entry.draft) if entry.draft else None
        options = method_options_of(entry)
        start = initial_checkpoint(recipe_of(entry), target, draft, config.seed, options)
        text = None if open_shape else entry.tokenizer or None
        return dataclasses.replace(
            start, name=name, open_tokenizer=lambda: tokenizer_for(target, text)
        )

    return opened


def task_of(config: ConfigDict, name: str) -> Task:
    """Loads the examples of the training called `name`."""
    entry = config.trainings[name]
    return load_configured_task(config, entry.task, entry.examples or None, entry.task.split)


def run_training(config: ConfigDict, name: str, folder: epath.Path) -> tuple[Json, dict]:
    """Runs or resumes a training. Returns its result, and the checkpoints that it started from."""
    entry, opened = config.trainings[name], opening_in(config, folder)
    checkpoints = {model: opened(model) for model in (entry.target, entry.draft) if model}
    target = checkpoints[entry.target]
    task = task_of(config, name)
    settings = training_settings_of(config, entry)
    text = tokenizer_for(target, entry.tokenizer or None)
    done = training.train(
        target,
        requests_of(task, entry.task, settings, text),
        folder / "trained" / name,
        method_options=method_options_of(entry),
        draft=checkpoints.get(entry.draft),
        references=[example.reference for example in task.examples],
        settings=settings,
        cache=entry.cached and folder / "cache",
        tokenizer=entry.tokenizer or None,
        mesh=config.mesh or None,
        **{option: config[option] for option in ("dtype", "kernel", "draft_sharding")},
        generation_config=model_options_of(config).generation_config,
        **dataclasses.asdict(recipe_of(entry)),
    )
    figures = {"training": name, "examples": len(task.examples), **dataclasses.asdict(done)}
    del figures["folder"]
    cut = count_cut(task, entry.task, text)
    return {"figures": [figures], "outputs": [], "sources_cut": cut}, checkpoints
