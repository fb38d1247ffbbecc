"""Turns the fields of a config into the library's own objects, without loading anything."""

import dataclasses
import json
from typing import Any

from ml_collections import ConfigDict

from specjax.experiments.config_options import (
    DRAFT_FIELDS,
    MODEL_FIELDS,
    STUDY_FIELDS,
    read_options,
)
from specjax.factory.draft_config import DraftConfig
from specjax.factory.factories import has_parameter
from specjax.options.loading import ModelOptions
from specjax.options.setting_kinds import VARIABLES
from specjax.settings import Settings
from specjax.training import Recipe

NGRAM_ORDERS = {"unigram": 1, "bigram": 2}


def ks_of(draft: ConfigDict, temperature: float) -> tuple[int, ...]:
    """Returns the draft lengths at which a draft is timed at this temperature."""
    return tuple(draft.sampled_ks if temperature and draft.sampled_ks else draft.ks)


def scored_k(draft: ConfigDict, temperature: float) -> int:
    """Returns the draft length at which a draft's outputs are scored: the middle one."""
    ks = ks_of(draft, temperature)
    return ks[len(ks) // 2]


def draft_config_of(draft: ConfigDict, k: int | None = None) -> DraftConfig:
    """Returns a draft's method at length `k`. A factory without that parameter keeps its own."""
    config = DraftConfig(draft.model, **read_options(DRAFT_FIELDS, draft))
    sets_its_own = config.kind == "factory" and not has_parameter(config.source, "k")
    return config if sets_its_own else dataclasses.replace(config, k=k)


def model_of(draft: ConfigDict) -> str | None:
    """Returns the name of the checkpoint or n-gram model that a draft uses, if it uses one."""
    return draft_config_of(draft).model_name


def models_of(study: ConfigDict) -> list[str]:
    """Returns the name of each model that a study uses, with the target first."""
    named = (name for d in study.drafts.values() for name in (model_of(d), d.warm_up_target))
    return [*dict.fromkeys([study.target, *filter(None, named)])]


def trained_in(model: str) -> str | None:
    """Returns the training whose result a model's name stands for, if there is one."""
    return model.removeprefix("trained/") if model.startswith("trained/") else None


def recipe_of(training: ConfigDict) -> Recipe:
    """Returns a training's hyperparameters."""
    return Recipe(**{field.name: training[field.name] for field in dataclasses.fields(Recipe)})


def method_options_of(training: ConfigDict) -> dict[str, Any]:
    """Returns the arguments for the `build` of a training's heads."""
    return json.loads(str(VARIABLES.checked("method_options", training.method_options or {}) or {}))


def training_settings_of(config: ConfigDict, training: ConfigDict) -> Settings:
    """Returns the settings with which a training's text is decoded."""
    own = {name: training[name] for name in ("max_new_tokens", "chat_template_kwargs")}
    return Settings(
        temperature=training.temperature, seed=config.seed, **read_options(STUDY_FIELDS, own)
    )


def model_options_of(config: ConfigDict) -> ModelOptions:
    """Returns how the config's models are stored and sharded."""
    return MODEL_FIELDS.build(read_options(MODEL_FIELDS, config))


def settings_of(config: ConfigDict, study: ConfigDict, temperature: float) -> Settings:
    """Returns the settings of a study's requests at one of its temperatures."""
    return Settings(
        temperature=temperature,
        seed=config.seed,
        end_tokens=() if study.simulated_alpha else None,  # Random weights would end at random.
        **read_options(STUDY_FIELDS, study),
    )
