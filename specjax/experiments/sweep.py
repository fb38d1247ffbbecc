"""`sweep`: the speed-up of every draft at every K, for about the price of one decoding."""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from specjax import cluster
from specjax.engine import Request, Settings
from specjax.engine.request import Prompt
from specjax.errors import InputError
from specjax.experiments import builders, runner
from specjax.experiments.config_options import DRAFT_FIELDS, MODEL_FIELDS
from specjax.experiments.results import Summary, grouped
from specjax.experiments.workdir import Json
from specjax.factory import ModelLoader
from specjax.factory.draft_config import DraftConfig
from specjax.factory.draft_spec import DraftSpec, draft_name
from specjax.factory.factories import has_parameter
from specjax.factory.heads import greatest_depth
from specjax.measure.requests import requests_or_samples
from specjax.options.fields import OptionSet, check_whole, is_list_of, is_number, refuse_unknown
from specjax.options.loading import MAX_K, SWEEP, DraftOptions
from specjax.settings import GUIDING
from specjax.system.digests import digest, fields_in_use
from specjax.system.folders import read_mark
from specjax.system.locations import Location, as_path
from specjax.tasks import Example, Task

_SETTINGS = OptionSet(Settings, without=["temperature", *GUIDING])


@SWEEP.document
def sweep(
    target: Location,
    drafts: Sequence[Location],
    prompts: Sequence[Prompt | Request] | None = None,
    *,
    output: Location | None = None,
    max_k: int = 10,
    temperature: float | Sequence[float] = 0.0,
    topology: str | None = None,
    confirm: int = 8,
    name: str = "the prompts",
    **settings: Any,
) -> Summary:
    """Finds the speed-up of each draft at each K, at batch size 1.

    The target decodes once. A chain from a draft model is then replayed for every K, and its best K
    is confirmed by a real run. Any other method is run at each K.

    Args:
        target: A hub name, a folder or `random:SHAPE[:SEED]`.
        drafts: The drafts, each as `load` takes it.
        prompts: The prompts or requests to decode. The default is a small built-in set.
        output: A work folder for the tables and figures. A later sweep into it, with more drafts,
            lengths or temperatures, computes only those, and its figures keep the earlier ones.
        max_k: The greatest draft length.
        temperature: One temperature, or several.
        topology: Devices, as in `plan`, for which to estimate the speed-ups too.
        confirm: How many of the prompts a confirming run decodes.
        name: What the figures call the prompts.
        **options
        **settings: Other fields of `Settings`.

    Returns:
        The results. Its `timing` has a row for each draft, temperature and K of this call.
    """
    if isinstance(drafts, str) or not isinstance(drafts, Sequence) or not drafts:
        raise InputError(f"a sweep needs a list of one or more drafts, not {drafts!r}")
    refuse_unknown("keyword", settings, [*SWEEP.fields, *_SETTINGS.fields])
    options, shared = SWEEP.build(SWEEP.select(settings)), _SETTINGS.select(settings)
    if not isinstance(options.verifier, str):
        raise InputError("a sweep stores its verifier's name; give it as package.module:factory")
    ks = range(1, check_whole("max_k", max_k, 1, MAX_K) + 1)
    given: Any = temperature if is_list_of(is_number, temperature) else [temperature]
    temperatures = tuple(dict.fromkeys(Settings(temperature=one).temperature for one in given))
    shaping = OptionSet(DraftOptions).select(vars(options))
    methods = {label: _method(one, shaping) for label, one in labelled(drafts, output).items()}
    if unused := [
        n for n, one in shaping.items() if all(vars(m)[n] != one for m in methods.values())
    ]:
        raise InputError(f"{unused[0]} does nothing for any of these drafts")

    loader = ModelLoader(target, options, list(methods.values()))
    engine = loader.engine_without_weights()
    requests = requests_or_samples(engine, prompts, Settings(**shared), warn_if_no_draft=False)
    requests = without_temperature(requests, 0.0, *temperatures * (len(temperatures) == 1))
    engine.encode(requests)  # A bad row is found here, where its file and line are still known.
    entries = {label: _entry(method, ks, loader) for label, method in methods.items()}
    earlier, examples = _earlier_study(output), _examples(requests)
    if earlier.get("timed", len(examples)) != len(examples):
        raise InputError(
            f"{output} holds a sweep of {earlier['timed']} prompts, and these are {len(examples)}; "
            "use a new folder"
        )
    study = builders.study(
        _without_end_slash(os.fspath(target)),
        _joined(earlier.get("drafts", {}), entries),
        builders.task(name),
        tokenizer=options.tokenizer or "",
        temperatures=tuple(dict.fromkeys([*earlier.get("temperatures", ()), *temperatures])),
        max_new_tokens="",  # As everywhere, the model's own limit applies if a row has none.
        timed=len(examples),
        replay=True,
        confirmed=check_whole("confirm", confirm, 1, 10**7),
        unpredicted=True,
        shared_prefill=True,
    )
    stored: dict[str, Any] = {
        field: value or "" for field, value in MODEL_FIELDS.select(vars(options)).items()
    }
    config = builders.experiment(
        "sweep",
        "command",
        {"sweep": study},
        verifier=options.verifier,
        estimate_for=topology or "",
        scoring_batch_size=options.batch_size,
        **stored,
    )
    with tempfile.TemporaryDirectory() if output is None else contextlib.nullcontext(output) as to:
        summary = runner.run(config, to, {study.task.name: Task(name, examples)})
    asked = {(label, k, t) for label in entries for k in entries[label].ks for t in temperatures}
    rows = [row for row in summary.timing if (row["draft"], row["k"], row["temperature"]) in asked]
    return dataclasses.replace(summary, timing=rows)


def _earlier_study(output: Location | None) -> Json:
    """Returns the study that a folder's figures show, or {} if no sweep has finished there."""
    if output is None:
        return {}
    folder = as_path(output)

    def read() -> Json:
        config: Any = read_mark(folder / "config.json", "config").get("config")
        rows = read_mark(folder / "summary.json", "timing").get("timing")
        if not (rows and isinstance(config, dict) and config.get("preset") == "command"):
            return {}
        study = config["studies"]["sweep"]  # It also has what an interrupted sweep asked for.
        return study | {
            "temperatures": sorted({row["temperature"] for row in rows}),
            "drafts": {
                label: study["drafts"][label] | {"ks": sorted({row["k"] for row in own})}
                for (label,), own in grouped(rows, "draft").items()
            },
        }

    return cluster.on_leader(read)


def _joined(earlier: Json, entries: dict[str, Any]) -> dict[str, Any]:
    """A folder's figures go on showing the drafts and lengths of its earlier sweeps."""
    return earlier | {
        label: entry.to_dict() | {"ks": sorted({*entry.ks, *earlier.get(label, entry)["ks"]})}
        for label, entry in entries.items()
    }


def _without_end_slash(name: str) -> str:
    """A shell's completion adds one to a folder's name. It stays if the rest names a method."""
    bare = name.rstrip("/")
    return bare if bare != name and bare and DraftSpec(bare).kind == "model" else name


def without_temperature(requests: Sequence[Request], *allowed: float) -> list[Request]:
    """Leaves the temperature to the sweep. A request that asks for another one is refused."""
    for place, one in enumerate(requests):
        if one.settings.temperature not in allowed:
            raise InputError(
                f"{one.origin or f'prompt {place}'} has a temperature of its own, and a sweep "
                "decodes all prompts at each of its temperatures; remove it"
            )
    return [one.replace(temperature=0.0) for one in requests]


def labelled(drafts: Sequence[Location], output: Location | None = None) -> dict[str, str]:
    """Returns each distinct draft by its label, which is its last part in plain characters.

    A draft that the folder `output` already has keeps its label.
    """
    labels = {
        label: one["model"] for label, one in _earlier_study(output).get("drafts", {}).items()
    }
    names = dict.fromkeys(_without_end_slash(draft_name(one)) for one in drafts)
    for name in (name for name in names if name not in labels.values()):
        last = re.sub(r"^(lookup\+)?.*/", r"\1", name.rstrip("/"))
        label = re.sub(r"[^\w+-]", "_", last)[:80]
        labels[label if label and label not in labels else f"{label}_{digest(name)[:6]}"] = name
    return {label: name for name in names for label in labels if labels[label] == name}


def _method(name: str, shaping: dict[str, Any]) -> DraftConfig:
    """The drafting options go to each draft that has a use for them."""
    method = DraftConfig(name)
    if method.kind == "none":
        raise InputError("plain decoding is always measured; leave out the draft 'none'")
    for option, value in shaping.items():  # A later option may need an earlier one.
        with contextlib.suppress(InputError):
            method = dataclasses.replace(method, **{option: value})
    return method


def _entry(method: DraftConfig, ks: range, loader: ModelLoader) -> Any:
    """Keeps the lengths that the method can draft. A factory that takes no `k` has just its own."""
    most = method.tree or len(ks)
    if method.kind == "factory":
        most = most if has_parameter(method.source, "k") else 1
    elif method.model_name:
        most = min(most, greatest_depth(loader.draft_config(method.model_name)) or most)
    fields = DRAFT_FIELDS.select(fields_in_use(method))
    return builders.draft(method.draft, ks[:most], **fields)


def _examples(requests: Sequence[Request]) -> list[Example]:
    """Each example keeps its request's settings."""
    rows = [one for one in requests if one.settings.max_new_tokens != 0]
    return [
        Example(at if one.id is None else one.id, one.prompt, settings=fields_in_use(one.settings))
        for at, one in enumerate(rows)
    ]
