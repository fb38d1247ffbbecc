"""The pre-norm block, and the `Model` interface over a stack of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from specjax.core.records import Output, Prefill, Tokens, Tree
from specjax.errors import InputError
from specjax.kernels.store import KeysValues
from specjax.models.attention import Attention, View
from specjax.models.cache import Cache, Placement, Source
from specjax.models.layers import MLP, Linear, Norm, Table

PREFILL_CHUNK = 512  # Longer prompts are read in pieces, so that scores never take T² memory.


class Block(nnx.Module):
    def __init__(
        self,
        norm: Callable[[], Norm],
        attention: Attention,
        mlp: MLP,
        cross: Attention | None = None,
    ) -> None:
        self.attention_norm, self.attention = norm(), attention
        self.cross_norm, self.cross = nnx.data(None if cross is None else norm()), nnx.data(cross)
        self.mlp_norm, self.mlp = norm(), mlp

    @jax.jit  # Layers are alike, so this is traced once for all of them.
    def __call__(
        self,
        x: jax.Array,
        view: View,
        cached: KeysValues,
        first_slot: jax.Array,
        source: tuple[KeysValues, View] | None = None,
    ) -> tuple[jax.Array, KeysValues]:
        normed = self.attention_norm(x)
        cached = self.attention.remember(normed, cached, first_slot, view)
        x += self.attention(normed, cached, view)
        if source is not None:
            assert self.cross is not None
            assert self.cross_norm is not None
            x += self.cross(self.cross_norm(x), *source)
        return x + self.mlp(self.mlp_norm(x)), cached


class Transformer(nnx.Module):
    """A decoder. A family sets the attributes below and says how it sees positions."""

    config: Any
    embedding: Table | None  # None when tied to the head.
    blocks: nnx.List[Block]
    final_norm: Norm
    head: Linear

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def is_encoder_decoder(self) -> bool:
        return False

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        batch, width = prompt.ids.shape
        cache = self._empty_cache(batch, width + room)
        count = jnp.maximum(prompt.length - 1, 0)
        size = min(width, PREFILL_CHUNK)
        chunks = jnp.pad(prompt.ids, ((0, 0), (0, -width % size))).reshape(batch, -1, size)

        def read(cache: Cache, ids: jax.Array) -> tuple[Cache, tuple[jax.Array, ...]]:
            tokens = Tokens(ids, jnp.minimum(count - cache.length, size))
            output, cache = self.extend(cache, tokens, hidden_layers=hidden_layers)
            return self.commit(cache, tokens.length), output.hidden  # XLA drops the unused head.

        cache, pieces = lax.scan(read, cache, chunks.swapaxes(0, 1))
        hidden = tuple(jnp.concatenate(list(piece), axis=1)[:, :width] for piece in pieces)
        return Prefill(cache, prompt, hidden)

    def extend(
        self,
        cache: Cache,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[Output, Cache]:
        placement = cache.place(tokens, offset, tree)
        x = self._embed(tokens, placement.positions)
        views = self._views(placement)
        sources: list[tuple[KeysValues, View] | None] = [None] * len(views)
        if cache.source is not None:
            cross_view = View(tokens.mask[:, :, None] & cache.source.mask[:, None, :])
            sources = [(layer, cross_view) for layer in cache.source.layers]

        states, layers = [], []
        for block, view, cached, source in zip(
            self.blocks, views, cache.layers, sources, strict=True
        ):
            states.append(x)
            x, cached = block(x, view, cached, placement.first_slot, source)
            layers.append(cached)
        states.append(self._head_input(x))
        output = Output(self.head(states[-1]), tuple(states[i] for i in hidden_layers))
        return output, cache.replace(layers=tuple(layers))

    def commit(self, cache: Cache, count: jax.Array, path: jax.Array | None = None) -> Cache:
        return cache.commit(count, path)

    def first_layers(self, count: int) -> Self:
        """A shallower decoder that shares this one's weights, as a draft."""
        if not 1 <= count <= len(self.blocks):
            raise InputError(f"cannot keep {count} of a model's {len(self.blocks)} layers")
        model = nnx.clone(self)
        model.config = dataclasses.replace(self.config, layers=count)
        model.blocks = nnx.List(list(model.blocks)[:count])
        return model

    def _empty_cache(self, batch: int, slots: int, source: Source | None = None) -> Cache:
        layers = tuple(block.attention.empty_cache(batch, slots) for block in self.blocks)
        return Cache(layers, jnp.zeros(batch, jnp.int32), source)

    def _embed(self, tokens: Tokens, positions: jax.Array) -> jax.Array:
        """Padding is zero, and without biases stays so: the native matmul skips such rows."""
        table = self.head if self.embedding is None else self.embedding
        return jnp.where(tokens.mask[..., None], table.rows(tokens.ids), 0)

    def _views(self, placement: Placement) -> list[View]:
        """A view for each layer."""
        return [View(placement.mask)] * len(self.blocks)

    def _head_input(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x)
