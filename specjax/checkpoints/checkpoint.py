"""Opening a checkpoint, which is cheap and finds most faults, and loading its weights."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp

from specjax import machine
from specjax.checkpoints import hub
from specjax.checkpoints.fill import ReadWeight, fill, panel_width, random_weights, weight_bytes
from specjax.checkpoints.hf_config import parse_config
from specjax.checkpoints.hf_weights import StoredWeights
from specjax.checkpoints.tokenizers import ByteTokenizer, Tokenizer, find_tokenizer
from specjax.errors import InputError
from specjax.models import SHAPES, Config, T5Config, Transformer

DTYPES = ("bfloat16", "float32")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    end_tokens: tuple[int, ...]
    open_tokenizer: Callable[[], Tokenizer | None]
    # Fetches and checks the weights. They have the last word on whether the head is tied.
    open_weights: Callable[[], tuple[Config, ReadWeight]]
    revision: str | None = None  # The hub's commit.


def open_checkpoint(name: str | Path) -> Checkpoint:
    """`name` is a hub name, a folder or `random:SHAPE[:SEED]`. No weights are fetched yet."""
    name = str(name)
    return _open_random(name) if name.startswith("random:") else _open_hugging_face(name)


def _open_random(name: str) -> Checkpoint:
    shape, has_seed, seed = name.removeprefix("random:").partition(":")
    if shape not in SHAPES:
        near = "".join(f" Did you mean {s}?" for s in difflib.get_close_matches(shape, SHAPES, 1))
        raise InputError(f"unknown shape {shape!r}.{near} The shapes are {', '.join(SHAPES)}.")
    if has_seed and not seed.isdecimal():
        raise InputError(f"the seed in {name!r} must be a whole number, 0 or more")
    config, read = SHAPES[shape], random_weights(int(seed or 0))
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

    def open_weights() -> tuple[Config, ReadWeight]:
        weights = StoredWeights(hub.locate(name, hub.WEIGHT_FILES, revision), config)
        return weights.config, weights

    open_tokenizer = functools.cache(lambda: find_tokenizer(folder))
    return Checkpoint(name, config, end_tokens, open_tokenizer, open_weights, revision)


def load_models(
    checkpoints: Sequence[Checkpoint], dtype: str = "bfloat16", kernel: str = "auto"
) -> list[Transformer]:
    """Checks all the checkpoints, and that together they fit in memory, before it reads any."""
    if dtype == "float16" and any(isinstance(c.config, T5Config) for c in checkpoints):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if dtype not in DTYPES:
        raise InputError(f"dtype must be {' or '.join(DTYPES)}, not {dtype!r}")
    needed = sum(weight_bytes(c.config.build(jnp.dtype(dtype))) for c in checkpoints)
    free = machine.free_memory()
    if 1.05 * needed > free:  # Leave something for caches and compiling.
        raise InputError(
            f"the {dtype} weights of {' and '.join(c.name for c in checkpoints)} take "
            f"{needed / 1e9:.1f} GB, too much for the {free / 1e9:.1f} GB of memory that is free; "
            "use a smaller model or a larger machine"
        )
    opened = [checkpoint.open_weights() for checkpoint in checkpoints]
    width = panel_width(kernel, dtype)
    models: list[Transformer] = []
    for config, read in opened:
        models.append(config.build(jnp.dtype(dtype)))
        fill(models[-1], read, width)
    return models


def load_model(name: str | Path, dtype: str = "bfloat16", kernel: str = "auto") -> Transformer:
    """A model for the pure layer. `kernel` is "auto", "native" or "xla"."""
    return load_models([open_checkpoint(name)], dtype, kernel)[0]
