"""The options that decide how an engine is built.

A field added here is at once a keyword of `specjax.load` and a flag of `generate`, `bench` and
`check`. One of `DraftOptions` or `ModelOptions` is a field of the experiment configs too.
"""

# ruff: noqa: RUF009 (`option` returns a dataclass field, not a shared default.)

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specjax import defaults
from specjax.options.fields import (
    SWITCH,
    Kind,
    Options,
    OptionSet,
    is_list_of,
    is_number,
    is_whole,
    one_of,
    option,
    whole,
)
from specjax.options.setting_kinds import KEYWORDS

if TYPE_CHECKING:
    from jax.sharding import Mesh

MAX_K = 64
MAX_TREE = 256
MAX_BATCH_SIZE = 4096

_K = Kind(
    f"a whole number from 0 to {MAX_K}, or auto",
    lambda k: k in ("auto", None) or (is_whole(k) and 0 <= k <= MAX_K),
    lambda text: text if text == "auto" else int(text),
    "N|auto",
)
_RATES = Kind(
    "a list of numbers, such as 0.7,0.1,0.05",
    lambda rates: is_list_of(is_number, rates),
    lambda text: [float(rate) for rate in text.split(",") if text],
    "X,Y,...",
    tuple,
)
_CONFIDENCE = Kind("at least 0 and below 1", lambda x: is_number(x) and 0 <= x < 1, float, "X")
_TEXTS = Kind(
    "a list of texts",
    lambda texts: is_list_of(lambda text: isinstance(text, str), texts),
    metavar="FILE",
    store=tuple,
)
_DTYPE = dataclasses.replace(
    one_of("bfloat16", "float32"),
    expected="bfloat16 or float32 (activations such as T5's overflow in float16)",
)
_PATH = Kind("a name or a path", lambda name: isinstance(name, str | os.PathLike | None))
_VERIFIER = Kind("a name or a function", lambda x: isinstance(x, str | None) or callable(x))
# Only the devices can tell whether a mesh is valid, so `make_mesh` checks it.
_MESH = Kind("a mesh", lambda _: True, metavar="AXES")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftOptions(Options):
    """How a drafter proposes tokens. docs/methods.md explains each method."""

    tree: int = option(
        0, whole(0, MAX_TREE), "Draft a tree of up to this many tokens, not a chain."
    )
    tree_shape: str = option(
        "dynamic",
        one_of("dynamic", "fixed"),
        "A dynamic tree grows where the draft is confident. A fixed one has one shape throughout.",
    )
    tree_rates: Sequence[float] = option(
        (), _RATES, "For a fixed tree: how often a node's first, second, ... child is accepted."
    )
    confidence: float = option(
        0.0, _CONFIDENCE, "Stop drafting once the draft's own probability falls below this."
    )
    draft_vocab: int = option(
        0, whole(0), "Trim the draft's vocabulary to this many frequent tokens, and the prompt's."
    )
    draft_vocab_texts: Sequence[str] = option(
        (), _TEXTS, "The texts in which to count the frequent tokens.", "--draft-vocab-from"
    )
    # It is kept as JSON text.
    draft_options: str | Mapping[str, Any] | None = option(
        None, KEYWORDS, "An argument for a drafter's factory.", "--draft-option"
    )
    draft_checkpoint: str | os.PathLike[str] | None = option(
        None, _PATH, "A path or a model's name, for a factory's parameter checkpoint or model."
    )
    intersect_tokenizers: bool = option(
        False,
        SWITCH,
        "Allow a draft with another tokenizer. It proposes the tokens that both have.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How the weights of the target and the draft models are stored, computed with and sharded."""

    dtype: str = option("bfloat16", _DTYPE, "The type of the weights and the KV caches.")
    quantize: str = option(
        "none", one_of("none", "int8", "int4"), "Quantize the target's weights. This is lossy."
    )
    draft_quantize: str = option(
        "auto",
        one_of("auto", "none", "int8", "int4"),
        "Quantize the draft's weights, which leaves the output exact. With the native CPU kernels, "
        "auto is int8. For the draft self, auto is int4.",
    )
    kernel: str = option(
        "auto",
        one_of("auto", "native", "xla", "pallas", "cudnn"),
        "The native CPU kernels, or an accelerator's attention backend.",
    )
    tokenizer: str | os.PathLike[str] | None = option(
        None, _PATH, "A tokenizer to use in place of the target's own."
    )
    generation_config: str = option(
        "apply",
        one_of("apply", "ignore"),
        "Whether the target's generation_config.json gives defaults, such as a repetition penalty.",
    )
    mesh: "str | Mesh | None" = option(
        None, _MESH, "The device mesh, for data and tensor parallelism, such as data=2,model=4."
    )
    draft_sharding: str = option(
        "auto",
        one_of("auto", "replicated", "split"),
        "Whether a draft model is copied to each device or sharded. With auto, its size decides.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _EngineOptions(Options):
    k: int | str | None = option(
        "auto",
        _K,
        "The draft length, or a tree's depth. With auto it is chosen in every round, and 0 is "
        "plain decoding.",
    )
    verifier: str | Callable[..., Any] | None = option(
        "auto",
        _VERIFIER,
        "The acceptance rule: auto, token, block, gumbel or package.module:factory.",
    )
    batch_size: int = option(
        defaults.BATCH_SIZE, whole(1, MAX_BATCH_SIZE), "The most prompts to decode together."
    )
    prefix_cache_mb: int = option(
        defaults.PREFIX_CACHE_MB, whole(0, 2**31), "Memory for the prefix cache; 0 turns it off."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions, DraftOptions, _EngineOptions):
    """All the options of `specjax.load`. Fields are listed from the last base to the first."""


# What each function takes. Its command takes the same.
LOAD = OptionSet(LoadOptions)
SERVE = OptionSet(LoadOptions, batch_size=defaults.SERVER_BATCH_SIZE)
TUNE = OptionSet(
    LoadOptions,
    only=("batch_size", "dtype", "quantize", "kernel", "tokenizer", "generation_config", "mesh"),
    batch_size=1,
)
SWEEP = OptionSet(
    LoadOptions,
    without=("k", "prefix_cache_mb", "draft_vocab_texts"),
    verifier="token",
    batch_size=defaults.SWEEP_BATCH_SIZE,
)
PLAN = OptionSet(
    LoadOptions,
    only=("k", "verifier", "batch_size", "dtype", "kernel", "mesh", "draft_sharding"),
    batch_size=1,
)
