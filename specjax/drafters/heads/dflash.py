"""DFlash (Chen, Liang and Liu, 2026): a whole block of tokens from one pass, and DSpark's heads.

Every layer turns the same fused hidden states into the keys and values of the committed text. The
block is the root and some mask tokens, which attend to that text and to each other. DSpark's Markov
head adds to each slot's logits a bias from the token before it. Drafts are verified exactly, so the
target's distribution is preserved.

Beyond the paper, the layers of an encoder-decoder's drafter also attend to the encoder's output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.drafters.heads import dflash_layout
from specjax.drafters.heads.anchored import (
    Anchors,
    anchored_attention,
    flat,
    rotations,
    text_in_view,
)
from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.borrowed import Borrowed
from specjax.drafters.heads.decoder import DecoderHeads, decoder_for, default_taps
from specjax.drafters.heads.losses import LossTotals
from specjax.drafters.heads.method import HeadsMethod
from specjax.drafters.heads.predictor import HeadsPredictor, committed
from specjax.drafters.predictor import StateWithCache, depths_of
from specjax.drafters.stepping import at_root
from specjax.drafters.trimmed import PromptHead
from specjax.errors import InputError
from specjax.families.qwen3 import Qwen3Config
from specjax.kernels.attention import soft_cap
from specjax.kernels.masks import AttentionMask
from specjax.models import SpeechConfig
from specjax.models.attention import Attention, AttentionInputs
from specjax.models.blocks import Block
from specjax.models.cache import CrossKVCache, KVCache
from specjax.models.heads import HeadsConfig, equalising_scale
from specjax.models.layers import Embedding, Linear, Norm
from specjax.models.projection import add_to_residual
from specjax.models.transformer import look_up
from specjax.options.fields import SWITCH, check_whole, number, optional

_POSITIVE = number(1e-30, 1e30)


class DFlash(DecoderHeads):
    """Qwen3 layers over a block that drafts `config.depth` tokens.

    Args:
        config: The heads' config.
        dtype: The type of the matrices.
        layers: How many layers new heads have.
        mlp_width: The width of their MLP, which is the target's by default.
        anchor_stride: Training drafts from one in so many tokens; by default, half a block.
        mask_token: The token in the slots after the root; by default, the vocabulary's last.
        sample_from_anchor: Whether each slot predicts the next position, and not its own.
        markov_rank: The rank of DSpark's Markov head, or 0 for none.
        confidence_inputs: How many inputs DSpark's confidence head has, or 0 for none. They are a
            slot's output, and then perhaps the Markov embedding. Training leaves it as it is.
        causal: Whether a slot sees only earlier ones. By default, it is so in windowed layers.
        embedding_scale: A factor on the embeddings.
        logit_scale: A factor on the logits.
        logit_cap: A soft cap on the logits, after that factor.
        **shared: As for `DecoderHeads`.
    """

    def __init__(
        self,
        config: HeadsConfig,
        dtype: DTypeLike,
        layers: int = 2,
        mlp_width: int | None = None,
        anchor_stride: int | None = None,
        mask_token: int | None = None,
        sample_from_anchor: bool = False,
        markov_rank: int = 0,
        confidence_inputs: int = 0,
        causal: bool | None = None,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        **shared: Any,
    ) -> None:
        c, target = decoder_for(config, Qwen3Config, layers, mlp_width), config.target
        super().__init__(config, dtype, c, **shared)
        self.first_slot = int(not SWITCH.checked("sample_from_anchor", sample_from_anchor))
        self.block_size = self.first_slot + config.depth
        stride = max(1, self.block_size // 2) if anchor_stride is None else anchor_stride
        self.anchor_stride = check_whole("anchor_stride", stride, 1, 256)
        last = target.vocab_size - 1
        mask_token = last if mask_token is None else mask_token
        self.mask_token = check_whole("mask_token", mask_token, 0, last)
        optional(SWITCH).checked("causal", causal)
        for name, factor in (("embedding_scale", embedding_scale), ("logit_scale", logit_scale)):
            _POSITIVE.checked(name, factor)
        optional(_POSITIVE).checked("logit_cap", logit_cap)
        self.causal, self.embedding_scale = causal, embedding_scale
        self.logit_scale, self.logit_cap = logit_scale, logit_cap

        def norm() -> Norm:
            return Norm(c.width, c.norm_epsilon)

        self.hidden_norm = norm()
        rank = check_whole("markov_rank", markov_rank, 0, 2**14)
        if confidence_inputs not in (0, c.width, c.width + rank):
            raise InputError("confidence_inputs must be 0, the width, or that plus markov_rank")
        self.markov_embedding = nnx.data(
            Embedding(dtype, vocab=target.vocab_size, rank=rank) if rank else None
        )
        self.markov_head = nnx.data(
            Linear(dtype, gain=0.3, vocab=len(config.vocabulary), rank=rank) if rank else None
        )
        self.confidence_head = nnx.data(
            Linear(dtype, True, chance=1, embed=confidence_inputs) if confidence_inputs else None
        )
        # T5's embeddings are far larger than a new layer's output, so they have a norm too.
        self.token_norm = nnx.data(norm() if target.is_encoder_decoder else None)
        self.source_norm = nnx.data(norm() if target.is_encoder_decoder else None)
        for index, block in enumerate(self.blocks if target.is_encoder_decoder else ()):
            cross = Attention(dtype, c.width, c.heads, c.kv_heads, c.head_size)
            cross.packs_keys = isinstance(target, SpeechConfig) and c.heads == c.kv_heads
            self.blocks[index] = Block(norm, block.attention, block.mlp, cross)

    def is_causal(self, layer: int) -> bool:
        return self.decoder.has_window(layer) if self.causal is None else self.causal

    def context(self, hidden: Sequence[jax.Array], real: jax.Array) -> jax.Array:
        """Returns what every layer projects to the text's keys and values, [B, N, width]."""
        return self.hidden_norm(self.features([jnp.where(real[..., None], x, 0) for x in hidden]))

    def source(self, prompt: Tokens, encoded: jax.Array | None) -> CrossKVCache | None:
        """Returns each layer's keys and values of the encoder's output, if there is an encoder."""
        if self.source_norm is None or encoded is None:
            return None
        normed = self.source_norm(encoded.astype(jnp.float32))
        layers = tuple(block.remember_source(normed) for block in self.blocks)
        return CrossKVCache(layers, prompt.encoded_length)

    def embed_blocks(self, target: Borrowed, roots: jax.Array, real: jax.Array) -> jax.Array:
        """Returns the inputs [B, A × block_size, width] of the blocks from `roots` [B, A]."""
        ids = jnp.where(jnp.arange(self.block_size) == 0, roots[..., None], self.mask_token)
        x = self.embed(target, flat(ids), jnp.repeat(real, self.block_size, axis=1))
        return x * self.embedding_scale if self.token_norm is None else self.token_norm(x)

    def after_attention(
        self, layer: int, x: jax.Array, real: jax.Array, source: CrossKVCache | None
    ) -> jax.Array:
        """Applies the rest of a layer."""
        block = self.blocks[layer]
        if source is not None:
            inputs = AttentionInputs(AttentionMask(real, source.length))
            x = block.cross.cross_attend(x, block.cross_norm, source.layers[layer], inputs)
        return block.mlp(x, block.mlp_norm)

    def columns(self, target: Borrowed, x: jax.Array, prompt: PromptHead | None) -> jax.Array:
        logits = super().columns(target, x, prompt)
        if (self.logit_scale, self.logit_cap) == (1, None):
            return logits
        scaled = soft_cap(
            jnp.where(jnp.isinf(logits), 0, logits) * self.logit_scale, self.logit_cap
        )
        return jnp.where(jnp.isinf(logits), logits, scaled)

    def biased(self, columns: jax.Array, previous: jax.Array) -> jax.Array:
        """Adds to logits [B, N, C] the Markov head's bias for the tokens [B, N] before them."""
        if self.markov_head is None:
            return columns
        bias = self.partitioning.constrain(self.markov_head(self._markov(previous)), "batch")
        return columns + row_state.fit(bias, columns.shape)  # The prompt's own tokens have none.

    def acceptance(self, output: jax.Array, previous: jax.Array) -> jax.Array:
        """Returns the confidence head's estimates [B, N] for some slots' normalised output."""
        assert self.confidence_head is not None
        if self.confidence_head.inputs > output.shape[-1]:
            output = jnp.concatenate([output, self._markov(previous)], axis=-1)
        return jax.nn.sigmoid(self.confidence_head(output)[..., 0])

    def _markov(self, ids: jax.Array) -> jax.Array:
        assert self.markov_embedding is not None
        return look_up(self.markov_embedding, ids, self.partitioning)

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        source = {} if encoded is None else {"source_norm.weight": equalising_scale(encoded)}
        return super().initial_weights(hidden, encoded) | source


class DFlashState(StateWithCache):
    prompt_head: PromptHead | None
    cache: KVCache  # The tokens that the target has read, which are all but the root.
    output: jax.Array  # [B, K, width]: this round's block, normalised, from its first drafting slot
    columns: jax.Array  # [B, K, C]: its logits, before the Markov head
    acceptance: jax.Array  # [B]: the confidence head's latest estimate


class DFlashPredictor(HeadsPredictor):
    """Runs the block at the root. It has its trained size, however few tokens are drafted."""

    heads: DFlash

    @property
    def ignores_path(self) -> bool:
        return self.heads.markov_head is None

    @property
    def acceptance(self) -> Callable[[DFlashState], jax.Array] | None:
        return None if self.heads.confidence_head is None else lambda state: state.acceptance

    def init(self, prompt: Tokens, target: Prefill, room: int) -> DFlashState:
        heads, context = self.heads, target.context
        batch, width = context.ids.shape
        cache = heads.empty_cache(batch, width + room + heads.block_size)
        cache = cache.replace(source=heads.source(prompt, target.encoded))
        cached = context.replace(length=jnp.maximum(context.length - 1, 0))
        prompt_head = heads.prompt_head(self.borrowed, prompt)
        output = jnp.zeros((batch, heads.config.depth, heads.decoder.width))
        count = self.borrowed.head.kept + (0 if prompt_head is None else prompt.ids.shape[1])
        columns = jnp.zeros((*output.shape[:2], count))
        cache = self._commit(cache, cached, target.hidden)
        return DFlashState(prompt_head, cache, output, columns, jnp.zeros(batch))

    def extend(
        self,
        state: DFlashState,
        turn: Turn,
        nodes: Tokens,
        offset: jax.Array,
        tree: Tree | None = None,
    ) -> tuple[jax.Array, DFlashState, object]:
        state = at_root(offset, lambda old: self._run_block(old, nodes), state)
        depths = depths_of(nodes, offset, tree)
        columns = self.heads.biased(rows.take(state.columns, depths), nodes.ids)
        if self.heads.confidence_head is not None:
            output = rows.take(state.output, depths[:, :1])
            state = state.replace(acceptance=self.heads.acceptance(output, nodes.ids[:, :1])[:, 0])
        return self.borrowed.head.by_token(columns, state.prompt_head), state, turn.cache

    def update(self, state: DFlashState, outcome: Outcome) -> DFlashState:
        return state.replace(cache=self._commit(state.cache, *committed(outcome)))

    def _run_block(self, state: DFlashState, nodes: Tokens) -> DFlashState:
        heads, cache, size = self.heads, state.cache, self.heads.block_size
        drafts = nodes.length > 0
        x = heads.embed_blocks(self.borrowed, nodes.ids[:, :1], drafts[:, None])
        block = Tokens(jnp.zeros(x.shape[:2], jnp.int32), drafts * size)
        causal = cache.place(block, 0, None)
        both_ways = causal.replace(mask=AttentionMask(block.mask, cache.length + size))
        inputs = [heads.decoder.attention_inputs(one) for one in (both_ways, causal)]
        layers = list(cache.layers)
        for index, layer in enumerate(heads.blocks):
            own = inputs[heads.is_causal(index)][index]
            x, layers[index] = layer.attention(
                x, layer.attention_norm, own, layers[index], cache.length
            )
            x = heads.after_attention(index, x, block.mask, cache.source)
        output = heads.final_norm(x[:, heads.first_slot :][:, : heads.config.depth])
        columns = heads.columns(self.borrowed, output, state.prompt_head)
        cache = cache.replace(layers=tuple(layers))
        return state.replace(cache=cache, output=output, columns=columns)

    def _commit(self, cache: KVCache, tokens: Tokens, hidden: Sequence[jax.Array]) -> KVCache:
        context = self.heads.context(hidden, tokens.mask)
        inputs = self.heads.decoder.attention_inputs(cache.place(tokens, 0, None))
        layers = tuple(
            block.attention.remember(context, None, own, layer, cache.length)
            for block, own, layer in zip(self.heads.blocks, inputs, cache.layers, strict=True)
        )
        return cache.replace(layers=layers).commit(tokens.length, None)


def _loss(heads: DFlash, batch: HeadsBatch) -> LossTotals:
    """Drafts a block from each anchor. Slot j has the weight exp(-j / γ), with γ half a block."""
    anchors, c, text = Anchors.of(batch, heads.anchor_stride), heads.decoder, batch.text
    size, depth, width = heads.block_size, heads.config.depth, text.ids.shape[1]
    positions, real = anchors.ahead(size), anchors.valid(1)
    target, ids = heads.borrow(batch.target), rows.take(text.ids, positions)
    context = heads.context(batch.data.hidden, text.mask)
    source = heads.source(batch.data.prompt, batch.data.encoded)
    x = heads.embed_blocks(target, ids[..., 0], real[..., 0])
    in_text = rotations(c, jnp.broadcast_to(jnp.arange(width), text.ids.shape))
    for index, inputs in enumerate(rotations(c, flat(positions))):
        attention, norm = heads.blocks[index].attention, heads.blocks[index].attention_norm
        cached = attention.project(context, None, in_text[index].rotation, "key", "value")
        queries, *own = attention.project(x, norm, inputs.rotation, "query", "key", "value")
        own = [one.reshape(*positions.shape, -1) for one in own]
        sees_text = text_in_view(c, index, positions[..., :1], positions, width)
        sees_own = real[..., None] & (np.tri(size, dtype=bool) | (not heads.is_causal(index)))
        mixed = anchored_attention(queries, cached, own, sees_text, sees_own, c.head_size)
        x = add_to_residual(x, attention.output, mixed, attention)
        x = heads.after_attention(index, x, flat(sees_own.any(-1)), source)
    output = heads.final_norm(x.reshape(*positions.shape, -1)[:, :, heads.first_slot :])
    prompt_head = heads.prompt_head(target, batch.data.prompt)
    logits = heads.biased(heads.columns(target, flat(output), prompt_head), flat(ids[..., :depth]))
    return anchors.loss(logits, prompt_head, jnp.exp(-jnp.arange(depth) / (size / 2)))


DFLASH = HeadsMethod(
    build=DFlash,
    loss=_loss,
    predictor=lambda heads, target: DFlashPredictor(heads, heads.borrow(target)),
    hidden_layers=default_taps,
    reads_encoder=True,
    depth=7,
    fixed_depth=True,
    drafts_a_block=True,
    published=dflash_layout.LAYOUT,
)
