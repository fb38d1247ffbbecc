"""Opening a checkpoint, which is cheap and finds most faults, and loading its weights."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from specjax import cluster, machine
from specjax.checkpoints import hub
from specjax.checkpoints.arrays import Arrays
from specjax.checkpoints.fill import ReadWeight, bytes_per_device, fill, runs_natively, suits_native
from specjax.checkpoints.hf_config import parse_config
from specjax.checkpoints.hf_weights import StoredWeights
from specjax.checkpoints.random_weights import RandomWeights
from specjax.checkpoints.saved import INDEX, SavedModel
from specjax.checkpoints.t5x_weights import END_TOKEN, T5XWeights, find_t5x, flattened
from specjax.checkpoints.tokenizers import ByteTokenizer, Tokenizer, find_tokenizer
from specjax.errors import InputError
from specjax.locations import Location, as_path, is_remote, reading
from specjax.models import SHAPES, Config, T5Config, Transformer
from specjax.models.heads import HeadsConfig
from specjax.models.partitioning import UNSPLIT, Partitioning

UNFINISHED = "training/run.json"  # What `train` writes first.
DTYPES = ("bfloat16", "float32")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any  # A `Config`; for a folder of trained heads, a `HeadsConfig`.
    end_tokens: tuple[int, ...]
    open_tokenizer: Callable[[], Tokenizer | None]
    # Fetches and checks the weights. They have the last word on whether the head is tied.
    open_weights: Callable[[], tuple[Any, ReadWeight]]
    revision: str | None = None  # The hub's commit.

    def with_weights(self, config: Any, read: ReadWeight) -> "Checkpoint":
        return dataclasses.replace(self, config=config, open_weights=lambda: (config, read))


def open_checkpoint(name: Location | Checkpoint) -> Checkpoint:
    """`name` is a hub name, a folder or `random:SHAPE[:SEED]`. No weights are fetched yet."""
    if isinstance(name, Checkpoint):
        return name
    name = os.fspath(name)
    if name.startswith("random:"):
        return _open_random(name)
    if "://" not in name and not (name and os.path.isdir(os.path.expanduser(name))):
        return _open_hugging_face(name)

    folder = as_path(name)
    with reading(name):
        if not folder.exists():
            raise InputError(f"{name} does not exist, or may not be read")
        if (folder / INDEX).exists():
            saved = SavedModel(folder)
            open_tokenizer = functools.cache(saved.open_tokenizer)
            return Checkpoint(
                name, saved.config, saved.end_tokens, open_tokenizer, lambda: (saved.config, saved)
            )
        is_hugging_face = not is_remote(name) and (folder / "config.json").exists()
        arrays = None if is_hugging_face else find_t5x(folder)
    if is_hugging_face:
        return _open_hugging_face(name)
    if arrays is None and (folder / UNFINISHED).exists():
        raise InputError(f"the training in {name} has not finished; run its command again")
    if arrays is None:
        raise InputError(
            f"{name} is not a model: it has no config.json (Hugging Face, in a local folder), "
            f"{INDEX}, or T5X checkpoint"
        )
    return _open_t5x(name, arrays)


def open_target(name: Location | Checkpoint) -> Checkpoint:
    """`open_checkpoint`, for what must be a whole model."""
    checkpoint = open_checkpoint(name)
    if isinstance(checkpoint.config, HeadsConfig):
        raise InputError(
            f"{checkpoint.name} holds trained heads, not a whole model; use it as the draft for "
            f"{checkpoint.config.target_name}"
        )
    return checkpoint


def open_t5x_params(params: Mapping[str, Any]) -> Checkpoint:
    return _open_t5x("the parameter tree", flattened(params))


def _open_t5x(name: str, arrays: Arrays) -> Checkpoint:
    read = T5XWeights(arrays, name)
    return Checkpoint(name, read.config, (END_TOKEN,), lambda: None, lambda: (read.config, read))


def _open_random(name: str) -> Checkpoint:
    shape, has_seed, seed = name.removeprefix("random:").partition(":")
    if shape not in SHAPES:
        near = "".join(f" Did you mean {s}?" for s in difflib.get_close_matches(shape, SHAPES, 1))
        raise InputError(f"unknown shape {shape!r}.{near} The shapes are {', '.join(SHAPES)}.")
    if has_seed and not seed.isdecimal():
        raise InputError(f"the seed in {name!r} must be a whole number, 0 or more")
    config, read = SHAPES[shape], RandomWeights(int(seed or 0))
    return Checkpoint(
        name, config, (ByteTokenizer.end_token,), ByteTokenizer, lambda: (config, read)
    )


def _open_hugging_face(name: str) -> Checkpoint:
    folder = hub.locate(name, hub.SMALL_FILES)
    revision = None if Path(name).expanduser().is_dir() else folder.name
    raw = hub.read_json(folder / "config.json")
    try:
        config = parse_config(raw)
    except InputError as error:
        raise InputError(f"{name}: config.json: {error}") from error

    generation = folder / "generation_config.json"
    end = (hub.read_json(generation) if generation.exists() else {}).get("eos_token_id")
    end = raw.get("eos_token_id") if end is None else end
    end_tokens = () if end is None else tuple(end) if isinstance(end, list) else (end,)
    if any(type(token) is not int for token in end_tokens):
        raise InputError(f"{name}: eos_token_id must be an id or a list of ids, not {end!r}")

    @functools.cache
    def open_weights() -> tuple[Config, ReadWeight]:
        weights = StoredWeights(hub.locate(name, hub.WEIGHT_FILES, revision), config)
        return weights.config, weights

    open_tokenizer = functools.cache(lambda: find_tokenizer(folder))
    return Checkpoint(name, config, end_tokens, open_tokenizer, open_weights, revision)


def check_dtype(dtype: str, checkpoints: Sequence[Checkpoint]) -> None:
    if dtype == "float16" and any(isinstance(c.config, T5Config) for c in checkpoints):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if dtype not in DTYPES:
        raise InputError(f"dtype must be {' or '.join(DTYPES)}, not {dtype!r}")


def check_quantize(value: str, name: str = "quantize", also: Sequence[str] = ()) -> None:
    if value not in (choices := (*also, "none", "int8")):
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def declare_model(config: Config, dtype: str, partitioning: Partitioning = UNSPLIT) -> Transformer:
    """A model with shapes and shardings but no values, to fill or to compile for."""
    model = config.build(jnp.dtype(dtype))
    model.partition(partitioning)
    return model


def load_models(
    checkpoints: Sequence[Checkpoint],
    dtype: str = "bfloat16",
    kernel: str = "auto",
    partitionings: Sequence[Partitioning] | None = None,
    quantize: Sequence[str] | None = None,
) -> list[Transformer]:
    """Checks all the checkpoints, and that together they fit in memory, before it reads any.

    `quantize` has for each "none", "int8", or "auto", which is int8 with the native kernel.
    """
    check_dtype(dtype, checkpoints)
    cluster.keep_libtpu_offline()
    layouts = partitionings or [UNSPLIT] * len(checkpoints)
    mesh = layouts[0].mesh
    models = [declare_model(c.config, dtype, p) for c, p in zip(checkpoints, layouts, strict=True)]

    def in_int8(native: bool) -> list[bool]:
        return [q == "int8" or (q == "auto" and native) for q in quantize or ["none"] * len(models)]

    # The kernel is not built yet, so that a refusal comes at once.
    expected = in_int8(kernel != "xla" and suits_native(dtype, on_mesh=mesh is not None))
    sizes = zip(map(bytes_per_device, models), expected, strict=True)
    needed = sum(size // jnp.dtype(dtype).itemsize if int8 else size for size, int8 in sizes)
    free = machine.free_memory(mesh)
    if 1.05 * needed > free:  # Leave something for caches and compiling.
        raise InputError(
            f"the weights of {' and '.join(c.name for c in checkpoints)} take "
            f"{needed / 1e9:.1f} GB{'' if mesh is None else ' on each device'}, too much for the "
            f"{free / 1e9:.1f} GB of memory that is free; use a smaller model, or a mesh that "
            "splits it over more memory"
        )
    opened = [checkpoint.open_weights() for checkpoint in checkpoints]
    native = runs_natively(kernel, dtype, on_mesh=mesh is not None)
    for index, (config, read) in enumerate(opened):
        if config != models[index].config:
            models[index] = declare_model(config, dtype, layouts[index])
        fill(models[index], read, native, in_int8(native)[index])
        if kernel == "cudnn":
            models[index].fuse_attention()
    return models


def load_model(
    name: Location | Checkpoint,
    dtype: str = "bfloat16",
    kernel: str = "auto",
    partitioning: Partitioning = UNSPLIT,
    quantize: str = "none",
) -> Transformer:
    """A model for the pure layer. `kernel` is one of `fill.KERNELS`; int8 is lossy."""
    check_quantize(quantize)
    return load_models([open_checkpoint(name)], dtype, kernel, [partitioning], [quantize])[0]
