"""An EAGLE for any family: one decoder block drafts from three of the target's hidden states.

The block's input at a position is that token's embedding and a feature of the position before: the
target's fused hidden states or, inside a draft, the block's own output. Unlike EAGLE-3's (Li et
al., 2025), the block is of the target's own family, and T5's also attends to the encoder's output.
Drafts are verified exactly, so the target's distribution is preserved.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.core import Prefill, Tokens
from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.features import FeaturePredictor
from specjax.drafters.heads.losses import LossTotals
from specjax.drafters.heads.method import HeadsMethod
from specjax.drafters.trimmed import PromptHead
from specjax.kernels.masks import AttentionMask
from specjax.models.attention import AttentionInputs
from specjax.models.blocks import Block
from specjax.models.cache import CrossKVCache, KVCache, Placement
from specjax.models.heads import HeadsConfig, NormedHeads, equalising_scale
from specjax.models.layers import Linear


class Eagle(NormedHeads):
    """The decoder block, and the projections that make its input."""

    def __init__(self, config: HeadsConfig, dtype: DTypeLike) -> None:
        super().__init__(config)
        target, width = config.target, config.target.width
        self.fuse = Linear(dtype, embed=width, features=len(config.hidden_layers) * width)
        self.token_norm, self.feature_norm = self.make_norm(), self.make_norm()
        self.mix = Linear(dtype, embed=width, features=2 * width)
        self.source_norm = nnx.data(self.make_norm() if target.is_encoder_decoder else None)
        blocks: Any = dataclasses.replace(target, layers=1).build(dtype).blocks
        self.block: Block = blocks[0]

    def features(self, hidden: Sequence[jax.Array]) -> jax.Array:
        """Fuses the target's hidden states, each [..., width], into one of that shape."""
        return self.fuse(self.normed(hidden))

    def inputs(self, embedded: jax.Array, features: jax.Array) -> jax.Array:
        """Mixes embeddings and features, both [B, N, width], into the block's input."""
        both = jnp.concatenate([self.token_norm(embedded), self.feature_norm(features)], axis=-1)
        return self.partitioning.constrain(self.mix(both), "batch")

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        source = {} if encoded is None else {"source_norm.weight": equalising_scale(encoded)}
        return super().initial_weights(hidden, encoded) | source


class EaglePredictor(FeaturePredictor):
    """Drafts with an EAGLE block.

    The keys and values of a single block depend only on its input. So the prompt, and the tokens
    that a round commits, enter the cache without attention or the MLP being run.

    Attributes:
        heads: The trained block.
        borrowed: The target's embedding and LM head.
    """

    heads: Eagle

    def empty(self, prompt: Tokens, target: Prefill, slots: int) -> tuple[PromptHead, KVCache]:
        block, batch, source = self.heads.block, len(prompt.ids), None
        if self.heads.source_norm is not None and target.encoded is not None:
            encoded = self.heads.source_norm(target.encoded.astype(jnp.float32))
            source = CrossKVCache((block.remember_source(encoded),), prompt.encoded_length)
        layers = (block.attention.empty_cache(batch, slots),)
        cache = KVCache(layers, jnp.zeros(batch, jnp.int32), source)
        return self.borrowed.prompt_head(prompt), cache

    def run(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> tuple[jax.Array, KVCache]:
        x, inputs = self._inputs(ids, features, placement)
        source = None
        if cache.source is not None:
            mask = AttentionMask(placement.mask.real, cache.source.length)
            source = cache.source.layers[0], AttentionInputs(mask)
        x, cached = self.heads.block(x, inputs, cache.layers[0], placement.first_slot, source)
        return x, cache.replace(layers=(cached,))

    def remember(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> KVCache:
        (x, inputs), block = self._inputs(ids, features, placement), self.heads.block
        cached = block.attention.remember(
            x, block.attention_norm, inputs, cache.layers[0], placement.first_slot
        )
        return cache.replace(layers=(cached,))

    def logits(self, x: jax.Array, prompt_head: PromptHead | None) -> jax.Array:
        return self.borrowed.head.logits(self.heads.final_norm(x), prompt_head)

    def _inputs(
        self, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> tuple[jax.Array, AttentionInputs]:
        embedded, real = self.borrowed.embed(ids, placement.positions), placement.mask.real
        inputs = (jnp.where(real[..., None], x, 0) for x in (embedded, features))
        return self.heads.inputs(*inputs), self.borrowed.shell.attention_inputs(placement)[-1]


def _loss(heads: Eagle, batch: HeadsBatch) -> LossTotals:
    """The paper's training-time test, in which a chain is drafted from every position at once.

    The KV cache holds the whole text with the target's features, and then O slots for each step. A
    query sees the text before its root, and the earlier steps of its own chain.
    """
    text, positions, depth = batch.text, batch.positions, heads.config.depth
    (size, text_width), width = text.ids.shape, positions.shape[1]
    predictor = EaglePredictor(heads, batch.target)
    prefill = Prefill(None, text, batch.data.hidden, batch.data.encoded)
    cache = predictor.init(batch.data.prompt, prefill, depth * width).cache
    features = heads.features(batch.root_hidden(0))

    text_positions = jnp.broadcast_to(jnp.arange(text_width), text.ids.shape)
    key_positions = jnp.concatenate([text_positions, *[positions] * depth], axis=1)
    key_step = jnp.concatenate([jnp.full(text_width, -1), jnp.repeat(jnp.arange(depth), width)])
    steps = []
    for step in range(depth):
        after_root = key_positions[:, None, :] - (positions - step)[:, :, None]
        on_chain = (after_root == key_step) & (key_step <= step)
        valid, visible = batch.has_root(step), jnp.where(key_step < 0, after_root < 0, on_chain)
        placement = Placement(
            jnp.full(size, text_width + step * width),
            positions,
            jnp.pad(key_positions, ((0, 0), (0, cache.slots - key_step.size))),
            AttentionMask(valid, jnp.zeros(size, jnp.int32), block=visible),
        )
        x, cache = predictor.run(cache, batch.previous_ids, features, placement)
        steps.append(batch.draft_logits(heads.final_norm(x), valid))
        features = jnp.roll(x, 1, axis=1)
    return batch.distillation_loss(steps)


EAGLE = HeadsMethod(
    build=Eagle,
    loss=_loss,
    predictor=EaglePredictor,
    # A low, a middle and a high layer, as in the paper.
    hidden_layers=lambda target: (min(2, target.layers // 4), target.layers // 2, -1),
    reads_encoder=True,
)
