"""Opens heads that other software has trained, through their method's `PublishedLayout`."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp

from specjax.checkpoints import hub
from specjax.checkpoints.arrays import Arrays, require_array
from specjax.checkpoints.checkpoint import Checkpoint, open_checkpoint
from specjax.checkpoints.hf_weights import open_tensors
from specjax.checkpoints.saved import INDEX, ByPath
from specjax.drafters.heads import PublishedLayout
from specjax.drafters.heads.registry import allowed_names, default_config, import_method
from specjax.errors import InputError
from specjax.models.heads import HeadsConfig
from specjax.models.layers import declared_weights
from specjax.system.locations import Location, as_name

logger = logging.getLogger(__name__)


def open_draft(location: Location | Checkpoint, target: Checkpoint) -> Checkpoint:
    """Like `open_checkpoint`, but also opens a published drafter for `target`."""
    if isinstance(location, Checkpoint):
        return location
    name = as_name(location)
    if name.startswith("random:") or "://" in name:
        return open_checkpoint(name)
    folder = hub.locate(name, hub.SMALL_FILES)
    return open_published_heads(name, folder, target) or open_checkpoint(name, folder)


def open_published_heads(name: str, folder: Path, target: Checkpoint) -> Checkpoint | None:
    """Reads the config of published heads. Their weights are downloaded when they are needed.

    Args:
        name: A hub name, or a local folder with `config.json` and safetensors files.
        folder: Where its small files are.
        target: The heads' target, whose config and tokenizer they take.

    Returns:
        The heads, or None if no built-in or allowed method recognises the config.

    Raises:
        InputError: The heads were made for another target, or cannot be run.
    """
    if (folder / INDEX).exists() or not (folder / "config.json").exists():
        return None
    raw = hub.read_config(name, folder)
    for method in allowed_names():
        layout = import_method(method).published
        with _naming(name):
            if layout is None or (fields := layout.read_config(raw, target.config)) is None:
                continue
            config = default_config(method, target.config, target.name)
            config = dataclasses.replace(config, **fields)
        _warn_of_another_name(name, config.target_name, target.name)
        return dataclasses.replace(
            target,
            name=name,
            config=config,
            open_weights=functools.cache(functools.partial(_open, name, folder, layout, config)),
            revision=hub.revision_of(name, folder),
        )
    return None


def _open(
    name: str, folder: Path, layout: PublishedLayout, config: HeadsConfig
) -> tuple[HeadsConfig, ByPath]:
    tensors = open_tensors(hub.weight_files(name, folder, is_drafter=True))
    with _naming(name):
        config = layout.read_tensors(config, tensors)
        declared = declared_weights(config.build(jnp.float32))
    names = {path: _first_held(layout.tensor_name(path), tensors) for path in declared}
    arrays = {
        path: require_array(tensors, names[path], name, weight.get_value().shape)
        for path, weight in declared.items()
    }
    for held in map(tensors.__getitem__, names.values()):
        if not held.is_float:
            raise InputError(f"{held.key} in {held.file} is {held.dtype}, and must hold floats")
    for unused in sorted(tensors.keys() - names.values()):
        if not (layout.ignored_tensors and re.search(layout.ignored_tensors, unused)):
            raise InputError(
                f"{name} holds tensors that {config.method} has no place for, such as {unused}; "
                "drafting without them would be wrong"
            )
    return config, ByPath(arrays)


def _first_held(names: str | tuple[str, ...], tensors: Arrays) -> str:
    names = (names,) if isinstance(names, str) else names
    return next((one for one in names if one in tensors), names[0])


def _warn_of_another_name(name: str, made_for: str, target: str) -> None:
    """A target of the same shape may be a fine-tuned or renamed one, so it is not refused."""
    names = [one.partition("@")[0] for one in (made_for, target)]
    on_hub = all(re.fullmatch(r"[\w-]+/[\w.-]+", one) and not os.path.isdir(one) for one in names)
    if on_hub and len({one.rpartition("/")[2].lower() for one in names}) > 1:
        logger.warning(
            "%s was made for %s, not %s. The output stays exact, but few tokens may be accepted",
            *(name, *names),
        )


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
