"""Chooses a draft's initial weights: a checkpoint's, some of its layers, or random ones."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.checkpoints import Checkpoint
from specjax.checkpoints.fill import ReadWeight
from specjax.checkpoints.random_weights import Index, RandomWeights
from specjax.drafters.heads.registry import default_config
from specjax.errors import InputError
from specjax.factory.loading import require_fit, require_same_tokenizer
from specjax.models import Config
from specjax.models.heads import Heads, HeadsConfig, OptionValue
from specjax.training.recipe import Recipe

MIN_DRAFT_VOCAB = 8192  # By default, heads propose this many tokens, or a quarter if that is more.
LAYER_STRIDE = 6  # By default, a draft that is cut from the target keeps one in so many layers.


def initial_checkpoint(
    recipe: Recipe,
    target: Checkpoint,
    draft: Checkpoint | None,
    seed: int,
    method_options: Mapping[str, OptionValue] | None = None,
) -> Checkpoint:
    """Returns what a run starts from, which has the shape of its result.

    New heads get their vocabulary and scales later, from `calibration.calibrate`.
    """
    if recipe.trains_heads and draft is None:
        config = _new_heads(recipe, target, method_options or {})
        return target.with_weights(config, RandomWeights(seed))
    if recipe.trains_heads and draft is not None and vars(draft.config).get("decoder"):
        return _published_start(recipe, target, draft, method_options or {})
    if method_options:
        raise InputError("method_options are only for new heads; leave them out")
    if recipe.trains_heads and draft is not None:
        _require_same_heads(recipe, target, draft)
        return draft
    start, layers = draft or target, recipe.layers
    if isinstance(start.config, HeadsConfig):
        raise InputError(f"{start.name} holds trained heads, and {recipe.method} trains a model")
    require_fit(target, start)
    if start.name.startswith("random:"):
        # It is only a shape, so it takes the target's vocabulary.
        _, read = start.open_weights()
        config = dataclasses.replace(start.config, vocab_size=target.config.vocab_size)
        start = start.with_weights(config, read)
    else:
        require_same_tokenizer(target, start)
    if draft is None and recipe.method == "distill" and not layers:
        count = max(1, round(target.config.layers / LAYER_STRIDE))
        layers = np.linspace(0, target.config.layers - 1, count).round().astype(int).tolist()
    start = with_layers(start, layers, recipe.encoder_layers)
    return start.with_weights(start.config, RandomWeights(seed)) if recipe.from_scratch else start


def is_whole_pretrained(recipe: Recipe, start: Checkpoint, has_draft: bool) -> bool:
    """Returns whether `start` is a pretrained model that keeps all its layers."""
    cut = recipe.layers or recipe.encoder_layers or (recipe.method == "distill" and not has_draft)
    new = recipe.trains_heads or recipe.from_scratch or start.name.startswith("random:")
    return not (cut or new)


def with_layers(
    checkpoint: Checkpoint, layers: Sequence[int], encoder_layers: Sequence[int] = ()
) -> Checkpoint:
    """Returns the model with only these layers, in this order. An empty list keeps them all."""
    chosen = {"blocks": layers, "encoder": encoder_layers}
    fields = vars(checkpoint.config)  # Not every family has every field.
    for name, own in (("layers", layers), ("encoder_layers", encoder_layers)):
        count = fields.get(name, 0)
        if own and not count:
            raise InputError(f"{checkpoint.name} has no encoder, so {name} does not apply")
        if not all(isinstance(layer, int) and 0 <= layer < count for layer in own):
            raise InputError(
                f"{name} must be among {checkpoint.name}'s {count}, counted from 0; not {list(own)}"
            )
    changes: dict[str, Any] = {"encoder_layers": len(encoder_layers)} if encoder_layers else {}
    if fields.get("mask_token") is not None:  # Training teaches it the next token alone.
        changes["mask_token"] = None

    def cut(config: Config) -> Config:
        return dataclasses.replace(config.with_layers(layers) if layers else config, **changes)

    def open_weights() -> tuple[Any, ReadWeight]:
        config, read = checkpoint.open_weights()

        def renumbered(match: re.Match) -> str:
            own = chosen[match[1]]
            return f"{match[1]}.{own[int(match[2])] if own else match[2]}"

        def read_chosen(path: str, weight: nnx.Param, index: Index) -> np.ndarray:
            return read(re.sub(r"^(blocks|encoder)\.(\d+)", renumbered, path), weight, index)

        return cut(config), read_chosen

    return dataclasses.replace(checkpoint, config=cut(checkpoint.config), open_weights=open_weights)


def _published_start(
    recipe: Recipe, target: Checkpoint, draft: Checkpoint, options: Mapping[str, OptionValue]
) -> Checkpoint:
    """A published drafter's weights depend on neither its depth nor the anchors of training."""
    _require_same_heads(dataclasses.replace(recipe, k=0), target, draft)
    if options.keys() - {"anchor_stride"}:
        raise InputError(f"{draft.name} has its own method_options, all but anchor_stride")
    config, read = draft.open_weights()
    merged = tuple({**dict(config.options), **options}.items())
    config = dataclasses.replace(config, depth=int(recipe.k or config.depth), options=merged)
    config.build(jnp.float32)  # This refuses a bad option.
    return draft.with_weights(config, read)


def _require_same_heads(recipe: Recipe, target: Checkpoint, draft: Checkpoint) -> None:
    if not isinstance(draft.config, HeadsConfig) or draft.config.method != recipe.method:
        raise InputError(
            f"{recipe.method} needs no draft. It can only start from heads of its own kind, "
            f"and {draft.name} holds none"
        )
    if recipe.k or recipe.draft_vocab or recipe.hidden_layers:
        raise InputError(
            f"{draft.name} has its own k, draft_vocab and hidden_layers; leave them out"
        )
    require_fit(target, draft)


def _new_heads(
    recipe: Recipe, target: Checkpoint, options: Mapping[str, OptionValue]
) -> HeadsConfig:
    config = default_config(recipe.method, target.config, target.name, recipe.hidden_layers)
    kept = recipe.draft_vocab or max(MIN_DRAFT_VOCAB, target.config.vocab_size // 4)
    if not all(isinstance(value, OptionValue) for value in options.values()):
        raise InputError("each method option must be a str, an int, a float, a bool or None")
    config = dataclasses.replace(
        config,
        depth=int(recipe.k or config.depth),
        vocabulary=config.vocabulary[:kept],
        options=tuple(sorted(options.items())),
    )
    try:
        heads = config.build(jnp.float32)
    except TypeError as error:
        raise InputError(
            f"build(config, dtype, **method_options) of {recipe.method} failed: {error}"
        ) from error
    declared = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(heads))
    if not (isinstance(heads, Heads) and declared):
        raise InputError(
            f"build of {recipe.method} must return a subclass of Heads, with all its weights in "
            "the Linear, Norm and Embedding layers of specjax.drafters.heads"
        )
    return config
