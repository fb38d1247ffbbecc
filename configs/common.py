"""The fields that every config has, with their defaults. docs/experiments.md explains them.

A field that is added must default to 0, "", () or False, with the behaviour from before it: a work
folder that lacks the field then still matches its config.
"""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from specjax.errors import InputError
from specjax.training.recipe import Recipe

ONE_CARD = ("h100", "")  # The topology and mesh of a `gpu` preset: any card of 80 GB.
HERE = Path(__file__).parent


def _with_defaults(defaults: dict[str, Any], fields: dict[str, Any]) -> ConfigDict:
    if unknown := fields.keys() - defaults.keys():
        raise InputError(
            f"unknown config field {min(unknown)!r}; the fields are {', '.join(defaults)}"
        )
    return ConfigDict(defaults | fields)


def pick(preset: str, **by_preset: Any) -> Any:
    if preset not in by_preset:
        raise InputError(f"give FILE.py:PRESET, with one of {', '.join(by_preset)}; not {preset!r}")
    return by_preset[preset]


def task(name: str, style: str = "plain", **fields: Any) -> ConfigDict:
    defaults = {
        "split": "test",
        "shots": 1,
        "max_source_tokens": 0,
        "home": "",
        "metric": "",
        "module": "",
    }
    return _with_defaults({"name": name, "style": style, **defaults}, fields)


def draft(
    model: str, ks: tuple[int, ...] = (), sampled_ks: tuple[int, ...] = (), **fields: Any
) -> ConfigDict:
    """`model` is whatever `--draft` takes, or an n-gram model's name."""
    defaults = {
        "layers": 0,
        "tree": 0,
        "tree_shape": "",
        "tree_rates": (),
        "confidence": 0.0,
        "draft_vocab": 0,
        "count_vocab": False,
        "intersect_tokenizers": False,
        "verifier": "",
        "warm_up": 0,
        "warm_up_target": "",
    }
    return _with_defaults({"model": model, "ks": ks, "sampled_ks": sampled_ks, **defaults}, fields)


def study(
    target: str, drafts: dict[str, ConfigDict], task: ConfigDict, **fields: Any
) -> ConfigDict:
    defaults = {
        "tokenizer": "",
        "temperatures": (0.0,),
        "top_p": 1.0,
        "top_k": 0,
        "max_new_tokens": 128,
        "batch_sizes": (1,),
        "timed": 0,
        "scored": 0,
        "samples": 1,
        "scored_drafts": (),
        "leniences": (),
        "simulated_alpha": 0.0,
        "unpredicted": False,
        "shared_prefill": False,
        "baseline": "",
    }
    return _with_defaults({"target": target, "drafts": drafts, "task": task, **defaults}, fields)


def training(target: str, task: ConfigDict, draft: str = "", **fields: Any) -> ConfigDict:
    """Other fields name its result as `trained/NAME`. It also has the fields of `Recipe`."""
    defaults = {
        "tokenizer": "",
        "examples": 0,
        "temperature": 0.0,
        "max_new_tokens": 128,
        "cached": True,
        **dataclasses.asdict(Recipe()),
    }
    return _with_defaults({"target": target, "draft": draft, "task": task, **defaults}, fields)


def experiment(
    name: str,
    preset: str,
    studies: dict[str, ConfigDict],
    tpu: tuple[str, str] = ("v4:2x2x1", "model=4"),
    run_code: bool = False,
    verifier: str = "token",  # The papers' Algorithm 1.
    trainings: dict[str, ConfigDict] | None = None,
) -> ConfigDict:
    """`tpu` is that preset's topology and mesh."""
    topology, mesh = {"tpu": tpu, "gpu": ONE_CARD}.get(preset, ("", ""))
    return ConfigDict(
        {
            "name": name,
            "preset": preset,
            "trainings": trainings or {},
            "studies": studies,
            "only": "",
            "data_dir": str(HERE / "tiny_data") if preset == "tiny" else "",
            "dtype": "bfloat16",
            "kernel": "auto",
            "quantize": "",  # "int8" for the targets, which is lossy.
            "draft_quantize": "",
            "topology": topology,
            "mesh": mesh,
            "draft_sharding": "auto",
            "verifier": verifier,
            "seed": 0,
            "scoring_batch_size": pick(preset, tiny=2, cpu=25, tpu=16, gpu=16),
            "ngram_examples": 20_000,
            "run_code": run_code,
        }
    )


def tiny_study(family: str, task: ConfigDict, **fields: Any) -> ConfigDict:
    """Random models rarely agree, so the draft is the target's own first layer."""
    target = f"random:{family}-tiny"
    sizes: dict[str, Any] = {
        "drafts": {"small": draft(target, (2,), layers=1)},
        "max_new_tokens": 8,
        "timed": 2,
        "scored": 2,
        "scored_drafts": ("small",),
    }
    return study(target, task=task, **sizes | fields)
