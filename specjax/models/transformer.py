"""The `Model` interface over a model's blocks."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from specjax.core import rows
from specjax.core.records import Output, Prefill, Tokens, Tree
from specjax.errors import InputError
from specjax.kernels.attention import soft_cap
from specjax.kernels.masks import AttentionMask
from specjax.models.attention import AttentionInputs
from specjax.models.blocks import Stacked, Unrolled
from specjax.models.cache import CrossKVCache, KVCache, Placement, Prefix
from specjax.models.layers import Embedding, Linear, Norm
from specjax.models.network import Network
from specjax.models.partitioning import Partitioning
from specjax.models.projection import normed

PREFILL_CHUNK = 512  # Longer prompts are read in pieces, so that scores never take T² memory.
CPU_CHUNK = 96  # A CPU pays for every place of a chunk, and running rows wait for it.


class Transformer(Network):
    """A decoder stack, which implements `core.Model`.

    A family sets the attributes below, and overrides `embed` or `attention_inputs` to encode
    positions.
    """

    embedding: Embedding | None  # None when tied to the head.
    blocks: Unrolled | Stacked
    final_norm: Norm
    head: Linear
    logit_cap: float | None = None  # A soft cap on the logits, as Gemma 2 has.
    takes_only = True  # These two are explained in `ModelTraits`.
    resizable = True

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def is_encoder_decoder(self) -> bool:
        return False

    @property
    def is_native(self) -> bool:
        return self.backend.is_native

    @property
    def straight_line(self) -> bool:
        return self.backend.straight_line

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        """Reads the prompts [B, T] in chunks. See `Model.prefill`."""
        batch, width = prompt.ids.shape
        cache = self.empty_cache(batch, width + room)
        count = jnp.maximum(prompt.length - 1, 0)
        size = min(width, PREFILL_CHUNK)
        chunks = jnp.pad(prompt.ids, ((0, 0), (0, -width % size))).reshape(batch, -1, size)

        def read(cache: KVCache, ids: jax.Array) -> tuple[KVCache, tuple[jax.Array, ...]]:
            tokens = Tokens(ids, jnp.minimum(count - cache.length, size))
            output, cache = self.extend(cache, tokens, hidden_layers=hidden_layers)
            return self.commit(cache, tokens.length), output.hidden  # XLA drops the unused head.

        cache, pieces = lax.scan(read, cache, chunks.swapaxes(0, 1))
        hidden = tuple(jnp.concatenate(list(piece), axis=1)[:, :width] for piece in pieces)
        return Prefill(cache, prompt, hidden)

    @property
    def chunk_size(self) -> int | None:
        """The tokens in one pass of `read_prefix`, or None if it reads a prompt whole."""
        return PREFILL_CHUNK if self.straight_line else CPU_CHUNK

    def empty_prefix(self, slots: int, hidden_layers: tuple[int, ...]) -> Prefix | None:
        """Returns what `read_prefix` starts from, for a prompt that is padded to `slots`."""
        hidden = tuple(jnp.zeros((1, slots, self.config.width)) for _ in hidden_layers)
        return Prefix(self.empty_cache(1, slots), self.partitioning.constrain(hidden))

    def read_prefix(
        self, prefix: Prefix, prompt: Tokens, chunks: jax.Array, hidden_layers: tuple[int, ...]
    ) -> Prefix:
        """Reads on in one prompt [1, T], for at most so many chunks.

        The chunks lie where they do however the work is split over calls, so it rounds alike.
        """
        size, count = min(prompt.ids.shape[1], self.chunk_size or 0), prompt.length - 1

        def read(_: jax.Array, prefix: Prefix) -> Prefix:
            slots = prefix.cache.length[:, None] + jnp.arange(size)
            length = jnp.minimum(count - prefix.cache.length, size)
            tokens = Tokens(rows.take(prompt.ids, slots), length)
            output, cache = self.extend(prefix.cache, tokens, hidden_layers=hidden_layers)
            pairs = zip(prefix.hidden, output.hidden, strict=True)
            hidden = tuple(old.at[:, slots[0]].set(new, mode="drop") for old, new in pairs)
            return Prefix(self.commit(cache, length), self.partitioning.constrain(hidden))

        unread = (count - prefix.cache.length).max()
        return lax.fori_loop(0, jnp.minimum(chunks, -(-unread // size)), read, prefix)

    def resume(
        self, prefix: Prefix, prompt: Tokens, room: int, hidden_layers: tuple[int, ...]
    ) -> Prefill:
        """Returns what `prefill` would, given that `read_prefix` has read the whole prompt."""
        cache = prefix.cache.cut(jnp.maximum(prompt.length - 1, 0), prompt.ids.shape[1] + room)
        return Prefill(cache, prompt, prefix.hidden)

    def extend(
        self,
        cache: KVCache,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
        skipped: jax.Array | None = None,
        only: jax.Array | None = None,
    ) -> tuple[Output, KVCache]:
        """Runs one forward pass over pending tokens, as `Model.extend` describes.

        Args:
            cache: The KV cache, into whose pending slots the tokens' keys and values are written.
            tokens: The tokens [B, N].
            offset: The number of pending nodes that come before them.
            tree: The shape of all the pending nodes, or None for a chain.
            hidden_layers: The hidden states to return.
            skipped: Flags [layers, 3] for the `SUBLAYERS` to leave out. A constant costs no branch.
            only: Places [B, n]. If given, the logits and the head's input are computed there alone.

        Returns:
            The logits [B, N, V] with the hidden states, and the cache.
        """
        placement = cache.place(tokens, offset, tree)
        x = self.embed(tokens, placement.positions)
        cross = None
        if cache.source is not None:
            cross = (
                cache.source.layers,
                AttentionInputs(AttentionMask(tokens.mask, cache.source.length)),
            )
        depth = len(self.blocks)
        wanted = [range(depth + 1)[layer] for layer in hidden_layers]
        kept = [layer for layer in wanted if layer < depth]
        x, layers, states = self.blocks.decode(
            x,
            self.attention_inputs(placement),
            cache.layers,
            placement.first_slot,
            cross,
            kept,
            skipped,
        )
        states[depth] = self.head_input(x if only is None else rows.take(x, only))
        if self.is_native and self.final_norm.bias is not None:  # The head then skips padding.
            real = tokens.mask if only is None else rows.take(tokens.mask, only)
            states[depth] = jnp.where(real[..., None], states[depth], 0)
        logits = self.lm_head(states[depth])
        return Output(logits, tuple(states[i] for i in wanted)), cache.replace(layers=layers)

    def commit(self, cache: KVCache, count: jax.Array, path: jax.Array | None = None) -> KVCache:
        return cache.commit(count, path)

    def embeddings(self, ids: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Returns the embeddings [B, N, width] of `ids` [B, N], however the weights are stored.

        A model with learned positions adds those of `positions` [B, N], which default to 0.
        """
        positions = jnp.zeros_like(ids) if positions is None else positions
        return self.embed(Tokens(ids, jnp.full(len(ids), ids.shape[1])), positions)

    def lm_head(self, hidden: jax.Array) -> jax.Array:
        """Returns the logits [B, N, V] of `hidden` [B, N, width], which is like hidden layer -1."""
        # Gathered whole, once: every device of a row then samples alike, with no more traffic.
        logits = self.partitioning.constrain(
            soft_cap(self.head(hidden), self.logit_cap), "batch", None, "vocab"
        )
        return self.partitioning.constrain(logits, "batch")

    def first_layers(self, count: int) -> Self:
        """Returns the model cut to its first `count` decoder layers. It shares the weights."""
        if not 1 <= count <= len(self.blocks):
            raise InputError(f"cannot keep {count} of a model's {len(self.blocks)} layers")
        model = nnx.clone(self)
        model.config = dataclasses.replace(self.config, layers=count)
        model.blocks = model.blocks.first(count)
        return model

    def without_layers(self) -> Self:
        """Returns just the embedding, position encoding and LM head, sharing their weights."""
        model = self.without_encoder()
        model.blocks = Unrolled([])
        return model

    def without_encoder(self) -> Self:
        """Returns a model that shares this one's decoder. It can `extend` this one's KV cache."""
        model = nnx.clone(self)
        for name, blocks in list(vars(model).items()):
            if isinstance(blocks, Unrolled | Stacked) and name != "blocks":
                setattr(model, name, Unrolled([]))
        return model

    def context(self, prompt: Tokens) -> Tokens:
        """Returns the decoder's input for a prompt, which without an encoder is the prompt."""
        return prompt

    def encode(self, source: Tokens, recompute: bool = False) -> jax.Array | None:
        """Returns the encoder's output [B, S, width], zero at padding, if there is an encoder."""
        return None

    def embed(self, tokens: Tokens, positions: jax.Array) -> jax.Array:
        """Returns embeddings [B, N, width]. Padding is zero, so the native matmul can skip it."""
        x = look_up(self.table, tokens.ids, self.partitioning)
        return jnp.where(tokens.mask[..., None], x, 0)

    @property
    def table(self) -> Embedding | Linear:
        """The layer whose rows are the tokens' embeddings."""
        return self.head if self.embedding is None else self.embedding

    def attention_inputs(self, placement: Placement) -> list[AttentionInputs]:
        """Returns each layer's attention mask, with any rotation or bias for the positions."""
        return [AttentionInputs(placement.mask)] * self.config.layers

    def head_input(self, x: jax.Array) -> jax.Array:
        return normed(self.final_norm, x, self.is_native)

    def empty_cache(self, batch: int, slots: int, source: CrossKVCache | None = None) -> KVCache:
        return KVCache(self.blocks.empty_cache(batch, slots), jnp.zeros(batch, jnp.int32), source)


class EncoderDecoder(Transformer):
    """A model whose blocks attend to an encoder. A family adds `encode`, `context` and `resume`."""

    @property
    def is_encoder_decoder(self) -> bool:
        return True

    @property
    def chunk_size(self) -> None:
        """The encoder reads both ways, so it reads a prompt whole."""

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        return self.resume(self.read_prefix(None, prompt), prompt, room, hidden_layers)

    def empty_prefix(self, slots: int, hidden_layers: tuple[int, ...]) -> None:
        """The encoder starts from nothing."""

    def read_prefix(
        self, prefix: Prefix | None, prompt: Tokens, chunks: object = 1, hidden_layers: tuple = ()
    ) -> Prefix:
        """Encodes the prompts, and computes every layer's cross-attention keys and values."""
        encoded = self.encode(prompt)
        assert encoded is not None
        cache = CrossKVCache(self.blocks.remember_source(encoded), prompt.encoded_length)
        return Prefix(cache, encoded=encoded)


def look_up(table: Embedding | Linear, ids: jax.Array, partitioning: Partitioning) -> jax.Array:
    """Returns a table's rows [B, N, width] for `ids` [B, N]."""
    if ids.size == 1 and partitioning.splits_weights:
        # XLA takes one id for a slice, and would gather the whole table on every device.
        twice = lax.optimization_barrier(jnp.tile(ids, 2))
        return lax.optimization_barrier(partitioning.constrain(table.rows(twice)))[:, :1]
    return partitioning.constrain(table.rows(ids), "batch")
