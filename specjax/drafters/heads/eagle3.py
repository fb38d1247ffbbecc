"""EAGLE-3 (Li et al., 2025), as its published checkpoints have it.

A Llama layer attends over [embedding of token t + 1, feature at t], adds the result to the feature,
and predicts token t + 2. Drafts are verified exactly, so the target's distribution is preserved.

Slot t of the KV cache holds token t, which is one later than in the paper. RoPE is relative, so
that changes nothing, provided that slot 0, which has no feature, is masked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.core import Prefill, Tokens, rows
from specjax.drafters.heads import eagle3_layout
from specjax.drafters.heads.anchored import (
    Anchors,
    KeysValues,
    anchored_attention,
    flat,
    rotations,
    text_in_view,
)
from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.decoder import DecoderHeads, decoder_for, default_taps
from specjax.drafters.heads.features import FeaturePredictor
from specjax.drafters.heads.losses import STEP_DECAY, LossTotals
from specjax.drafters.heads.method import HeadsMethod
from specjax.drafters.trimmed import PromptHead
from specjax.errors import InputError
from specjax.models import LlamaConfig
from specjax.models.attention import Attention, AttentionInputs
from specjax.models.cache import KVCache, Placement
from specjax.models.heads import HeadsConfig
from specjax.models.layers import Norm
from specjax.models.projection import add_to_residual
from specjax.options.fields import SWITCH, check_whole


class Eagle3(DecoderHeads):
    """The layers, of which only the first reads the embedding.

    Args:
        config: The heads' config.
        dtype: The type of the matrices.
        layers: How many layers new heads have.
        mlp_width: The width of their MLP, which is the target's by default.
        anchor_stride: Training drafts from one in so many tokens.
        norm_before_residual: Whether the residual stream starts from the normalised feature.
        norm_output: Whether the output that is fed back has been through the final norm.
        **shared: As for `DecoderHeads`.
    """

    def __init__(
        self,
        config: HeadsConfig,
        dtype: DTypeLike,
        layers: int = 1,
        mlp_width: int | None = None,
        anchor_stride: int = 1,
        norm_before_residual: bool = False,
        norm_output: bool = False,
        **shared: Any,
    ) -> None:
        if config.target.is_encoder_decoder:
            raise InputError(
                "eagle3 is for decoder-only targets; for this one, use dflash or eagle"
            )
        c = decoder_for(config, LlamaConfig, layers, mlp_width)
        super().__init__(config, dtype, c, **shared)
        self.anchor_stride = check_whole("anchor_stride", anchor_stride, 1, 32)
        self.norm_before_residual = SWITCH.checked("norm_before_residual", norm_before_residual)
        self.norm_output = SWITCH.checked("norm_output", norm_output)
        norm = functools.partial(Norm, epsilon=c.norm_epsilon)
        self.hidden_norm = norm(c.width)
        self.blocks[0].attention = Attention(
            dtype,
            *(c.width, c.heads, c.kv_heads, c.head_size),
            qkv_bias=c.qkv_bias,
            output_bias=c.output_bias,
            head_norm=None if self.blocks[0].attention.query_norm is None else norm,
            input_width=2 * c.width,
        )

    def attention_input(
        self, layer: int, x: jax.Array, embedded: jax.Array
    ) -> tuple[jax.Array, Norm | None, jax.Array]:
        """Returns what a layer's attention reads, any norm for that, and the residual stream."""
        block = self.blocks[layer]
        if layer:
            return x, block.attention_norm, x
        normed = self.hidden_norm(x)
        both = jnp.concatenate([block.attention_norm(embedded), normed], axis=-1)
        return both, None, normed if self.norm_before_residual else x

    def attention_inputs(self, placement: Placement) -> list[AttentionInputs]:
        """Returns each layer's mask and RoPE. Only the token in slot 0 sees that slot."""
        start = jnp.minimum(1, placement.positions)
        if placement.mask.block is not None:  # A window may not reach into a tree's block.
            start = jnp.minimum(start, placement.mask.length[:, None])

        def masked(inputs: AttentionInputs) -> AttentionInputs:
            own = inputs.mask.window_start
            both = start if own is None else jnp.maximum(own, start)
            return inputs.replace(mask=inputs.mask.replace(window_start=both))

        return list(map(masked, self.decoder.attention_inputs(placement)))

    def layer(
        self, index: int, x: jax.Array, embedded: jax.Array, inputs: AttentionInputs, *cached: Any
    ) -> tuple[jax.Array, Any]:
        """Applies one layer. `cached` is its KV cache and the first slot, or nothing."""
        block, (read, norm, residual) = self.blocks[index], self.attention_input(index, x, embedded)
        x, cache = block.attention(read, norm, inputs, *cached, residual=residual)
        return block.mlp(x, block.mlp_norm), cache

    def fed_back(self, x: jax.Array) -> jax.Array:
        """Turns the last layer's output into the next step's feature."""
        return self.final_norm(x) if self.norm_output else x

    def head_input(self, feature: jax.Array) -> jax.Array:
        return feature if self.norm_output else self.final_norm(feature)


class Eagle3Predictor(FeaturePredictor):
    """Drafts with EAGLE-3. Committed tokens need only keys and values from the last layer."""

    heads: Eagle3

    def empty(
        self, prompt: Tokens, target: Prefill, slots: int
    ) -> tuple[PromptHead | None, KVCache]:
        cache = self.heads.empty_cache(len(prompt.ids), slots)
        return self.heads.prompt_head(self.borrowed, prompt), cache

    def run(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> tuple[jax.Array, KVCache]:
        x, cache = self._layers(cache, ids, features, placement, whole=len(cache.layers))
        return self.heads.fed_back(x), cache

    def remember(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> KVCache:
        return self._layers(cache, ids, features, placement, whole=len(cache.layers) - 1)[1]

    def logits(self, x: jax.Array, prompt_head: PromptHead | None) -> jax.Array:
        columns = self.heads.columns(self.borrowed, self.heads.head_input(x), prompt_head)
        return self.borrowed.head.by_token(columns, prompt_head)

    def _layers(
        self, cache: KVCache, ids: jax.Array, x: jax.Array, placement: Placement, whole: int
    ) -> tuple[jax.Array, KVCache]:
        heads, real, layers = self.heads, placement.mask.real, list(cache.layers)
        embedded, x = heads.embed(self.borrowed, ids, real), jnp.where(real[..., None], x, 0)
        for index, inputs in enumerate(heads.attention_inputs(placement)):
            cached = layers[index], placement.first_slot
            if index < whole:
                x, layers[index] = heads.layer(index, x, embedded, inputs, *cached)
            else:
                read, norm, _ = heads.attention_input(index, x, embedded)
                layers[index] = heads.blocks[index].attention.remember(read, norm, inputs, *cached)
        return x, cache.replace(layers=tuple(layers))


def _read_text(heads: Eagle3, batch: HeadsBatch) -> tuple[jax.Array, list[KeysValues]]:
    """Returns the feature [B, T, width] before each of the text's tokens, and each layer's keys."""
    text, cached = batch.text, []
    own = heads.features([jnp.where(text.mask[..., None], one, 0) for one in batch.data.hidden])
    x = features = jnp.pad(own[:, :-1], ((0, 0), (1, 0), (0, 0)))
    embedded = heads.embed(batch.target, text.ids, text.mask)
    positions = jnp.broadcast_to(jnp.arange(text.ids.shape[1]), text.ids.shape)
    for index, inputs in enumerate(heads.attention_inputs(Placement.causal(positions, text.mask))):
        read, norm, _ = heads.attention_input(index, x, embedded)
        attention = heads.blocks[index].attention
        cached.append(attention.project(read, norm, inputs.rotation, "key", "value"))
        x, _ = heads.layer(index, x, embedded, inputs)  # XLA drops the last.
    return features, cached


def _loss(heads: Eagle3, batch: HeadsBatch) -> LossTotals:
    """The paper's training-time test: each anchor's chain is unrolled on its own output."""
    anchors, depth, c = Anchors.of(batch, heads.anchor_stride), heads.config.depth, heads.decoder
    positions, valid = anchors.ahead(depth), anchors.valid(depth)
    features, text = _read_text(heads, batch)
    x, width, outputs = rows.take(features, positions[..., 0]), features.shape[1], []
    chains: list[list[KeysValues]] = [[] for _ in text]
    for step in range(depth):
        at, real = positions[..., step], valid[..., step]
        embedded = heads.embed(batch.target, rows.take(batch.text.ids, at), real)
        x = jnp.where(real[..., None], x, 0)
        for index, inputs in enumerate(rotations(c, at)):
            block, (read, norm, x) = heads.blocks[index], heads.attention_input(index, x, embedded)
            queries, *own = block.attention.project(
                read, norm, inputs.rotation, "query", "key", "value"
            )
            chains[index].append(own)
            own = [jnp.stack(one, axis=2) for one in zip(*chains[index], strict=True)]
            sees_text = text_in_view(c, index, positions[..., :1], at[..., None], width)
            sees_text &= jnp.arange(width) > 0
            sees_own = jnp.repeat(real[..., None, None], step + 1, axis=-1)
            mixed = anchored_attention(queries, text[index], own, sees_text, sees_own, c.head_size)
            x = add_to_residual(x, block.attention.output, mixed, block.attention)
            x = block.mlp(x, block.mlp_norm)
        outputs.append(heads.head_input(x := heads.fed_back(x)))
    target = heads.borrow(batch.target)
    prompt_head = heads.prompt_head(target, batch.data.prompt)
    logits = heads.columns(target, flat(jnp.stack(outputs, axis=2)), prompt_head)
    return anchors.loss(logits, prompt_head, STEP_DECAY ** jnp.arange(depth))


EAGLE3 = HeadsMethod(
    build=Eagle3,
    loss=_loss,
    predictor=lambda heads, target: Eagle3Predictor(heads, heads.borrow(target)),
    hidden_layers=default_taps,
    published=eagle3_layout.LAYOUT,
)
