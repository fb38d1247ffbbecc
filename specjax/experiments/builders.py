"""The builders of a config, and the defaults of its fields. docs/experiments.md explains each.

The options of `load` and the sampling settings are fields by their own declarations. Any other
field that is added must default to 0, "", () or False, and then behave as before it was added. A
work folder that lacks the field then still matches its config.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from specjax.drafters.heads import HeadsMethod, registry
from specjax.errors import InputError
from specjax.experiments.built_in import FOLDER
from specjax.experiments.config_options import (
    DRAFT_FIELDS,
    MODEL_FIELDS,
    STUDY_FIELDS,
    config_defaults,
)
from specjax.options.fields import plain, refuse_unknown
from specjax.training.recipe import Recipe

__all__ = ["draft", "experiment", "pick", "study", "task", "training"]

ONE_CARD = ("h100", "")  # The topology and mesh of a `gpu` preset: any card of 80 GB.
Part = Any  # What a builder returns, or its arguments in a dict.
_MAPPINGS = (ConfigDict, Mapping)


def pick(preset: str, **by_preset: Any) -> Any:
    """Returns the argument that is named `preset`."""
    if preset not in by_preset:
        raise InputError(f"give CONFIG:PRESET, with one of {', '.join(by_preset)}; not {preset!r}")
    return by_preset[preset]


def task(name: str, style: str = "plain", **fields: Any) -> ConfigDict:
    """Describes a data set, such as `xsum` or `file:PATH`, and the `style` of its prompts."""
    defaults = {
        "name": "",
        "style": "",
        "split": "test",
        "shots": 1,
        "max_source_tokens": 0,
        "home": "",
        "metric": "",
        "module": "",
    }
    return _filled(defaults, fields | {"name": name, "style": style})


def draft(
    model: str, ks: Iterable[int] = (), sampled_ks: Iterable[int] = (), **fields: Any
) -> ConfigDict:
    """Describes one way to draft.

    Args:
        model: Whatever `--draft` takes, or `unigram` or `bigram`.
        ks: The draft lengths to time.
        sampled_ks: The lengths to time above temperature 0, if they differ.
        **fields: Any other fields of a draft.

    Returns:
        An entry for a study's `drafts`.
    """
    defaults = {
        "model": "",
        "ks": (),
        "sampled_ks": (),
        "layers": 0,
        **config_defaults(DRAFT_FIELDS),
        "count_vocab": False,
        "verifier": "",
        "warm_up": 0,
        "warm_up_target": "",
    }
    return _filled(defaults, fields | {"model": model, "ks": ks, "sampled_ks": sampled_ks})


def study(target: str, drafts: Mapping[str, Part], task: Part, **fields: Any) -> ConfigDict:
    """Describes one target, measured on one task with each of `drafts`, which have labels."""
    defaults = {
        "target": "",
        "tokenizer": "",
        "temperatures": (0.0,),
        **config_defaults(STUDY_FIELDS),
        "batch_sizes": (1,),
        "timed": 0,
        "replay": False,
        "confirmed": 0,
        "scored": 0,
        "samples": 1,
        "scored_drafts": (),
        "leniences": (),
        "simulated_alpha": 0.0,
        "unpredicted": False,
        "shared_prefill": False,
        "baseline": "",
    }
    built = _filled(defaults, fields | {"target": target})
    built.task, built.drafts = _as_task(task), _each("drafts", drafts, draft, "model")
    return built


def training(target: str, task: Part, draft: str = "", **fields: Any) -> ConfigDict:
    """Describes a training, which also has the options of `train`. It makes `trained/NAME`."""
    defaults = {
        "target": "",
        "draft": "",
        "tokenizer": "",
        "examples": 0,
        "temperature": 0.0,
        "max_new_tokens": 128,
        "chat_template_kwargs": "",
        "cached": True,
        "method_options": "",
        **dataclasses.asdict(Recipe()),
    }
    if isinstance(fields.get("method"), HeadsMethod):
        fields["method"] = registry.name_of(fields["method"])
    built = _filled(defaults, fields | {"target": target, "draft": draft})
    built.task = _as_task(task)
    return built


def experiment(
    name: str,
    preset: str = "",
    studies: Mapping[str, Part] | None = None,
    tpu: tuple[str, str] = ("v4:2x2x1", "model=4"),
    *,
    trainings: Mapping[str, Part] | None = None,
    **fields: Any,
) -> ConfigDict:
    """Builds a whole config.

    Args:
        name: The experiment's name, by which published figures are found.
        preset: The preset's name. `tiny` reads built-in rows in place of the data sets, and `gpu`
            and `tpu` set a topology.
        studies: What to measure, by name.
        tpu: The topology and mesh of the `tpu` preset.
        trainings: What to train first, by name.
        **fields: Any other top-level fields.

    Returns:
        The config, for `specjax run`.
    """
    topology, mesh = {"tpu": tpu, "gpu": ONE_CARD}.get(preset, ("", ""))
    defaults = {
        "name": "",
        "preset": "",
        "only": "",
        "data_dir": str(FOLDER / "tiny_data") if preset == "tiny" else "",
        **config_defaults(MODEL_FIELDS) | {"mesh": mesh},
        "topology": topology,
        "estimate_for": "",
        "verifier": "token",  # The papers' Algorithm 1.
        "seed": 0,
        "scoring_batch_size": {"tiny": 2, "tpu": 16, "gpu": 16}.get(preset, 25),
        "ngram_examples": 20_000,
        "run_code": False,
        "allow_unconfined_code": False,
    }
    built = _filled(defaults, fields | {"name": name, "preset": preset})
    built.studies = _each("studies", studies or {}, study, "target", "drafts", "task")
    built.trainings = _each("trainings", trainings or {}, training, "target", "task")
    return built


def checked(config: object) -> ConfigDict:
    """Returns a config with its defaults filled in. It may have been written as plain dicts.

    Raises:
        InputError: A field is missing, unknown or of the wrong type.
    """
    return _built("the config", config, experiment, "name")


def _as_task(part: Part) -> ConfigDict:
    return _built("task", {"name": part} if isinstance(part, str) else part, task, "name")


def _each(path: str, parts: object, build: Callable[..., Any], *required: str) -> ConfigDict:
    if not isinstance(parts, _MAPPINGS):
        raise InputError(f"{path} must be a dict, with a name for each; not {parts!r}")
    for name in parts:
        # A name is a part of a cell's file name, and of the path in an override.
        if not isinstance(name, str) or not name or set(name) & set("./\\\0"):
            raise InputError(f"{path}: a name must be text with no dot or slash, not {name!r}")
    return ConfigDict({n: _built(f"{path}.{n}", parts[n], build, *required) for n in parts})


def _built(path: str, part: Any, build: Callable[..., Any], *required: str) -> ConfigDict:
    if not isinstance(part, _MAPPINGS):
        raise InputError(f"{path} must come from {build.__name__}(), or be a dict; not {part!r}")
    if missing := [name for name in required if name not in part]:
        raise InputError(f"{path} lacks the field {missing[0]}")
    try:
        return build(**dict(part.items()))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _filled(defaults: dict[str, Any], fields: dict[str, Any]) -> ConfigDict:
    refuse_unknown("config field", fields, defaults)
    return ConfigDict(defaults | {n: _like(defaults[n], n, one) for n, one in fields.items()})


def _like(default: Any, name: str, value: Any) -> object:
    """Returns a value in the type of its default, so that JSON can hold it."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else plain(value)
    is_list = isinstance(value, list | tuple | range | np.ndarray)
    if isinstance(default, tuple) and not isinstance(value, _MAPPINGS):
        return tuple(map(plain, value)) if is_list else (value,)
    if name in (*STUDY_FIELDS.fields, *DRAFT_FIELDS.fields, "method_options"):
        # The option's own declaration checks it. A mapping is kept as its flag would have it.
        return json.dumps(dict(value.items())) if isinstance(value, _MAPPINGS) else value
    if not isinstance(value, (int, float) if isinstance(default, float) else type(default)):
        raise InputError(f"{name} must be of the type {type(default).__name__}, not {value!r}")
    return type(default)(value)
