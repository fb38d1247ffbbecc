"""The attention layer that all families share."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax import lax
from jax.typing import DTypeLike

from specjax.kernels.attention import (
    blockwise_attention,
    fused_attention,
    native_attention,
    xla_attention,
)
from specjax.kernels.layouts import is_packed
from specjax.kernels.store import KeysValues, as_cache, native_store, xla_store
from specjax.models.layers import Linear, Norm
from specjax.models.partitioning import UNSPLIT, Partitioning
from specjax.models.projection import Projection

FUSED_QUERIES = 64  # With fewer, the scores are small, and reading the live slots alone gains more.
FUSED_HEAD_SIZES = range(8, 129, 8)


class View(struct.PyTreeNode):
    """What N queries see of T keys. It is worked out once for all layers."""

    mask: jax.Array  # [B, N, T]
    bias: jax.Array | None = None  # [B or 1, H, N, T]
    rotation: tuple[jax.Array, jax.Array] | None = None


class Attention(nnx.Module):
    partitioning: Partitioning = UNSPLIT
    fused = False  # Whether a prompt is read with cuDNN.

    def __init__(
        self,
        dtype: DTypeLike,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        scaled: bool = True,
        qkv_bias: bool = False,
        output_bias: bool = False,
    ) -> None:
        self.kv_heads, self.head_size = kv_heads, head_size
        self.scale = head_size**-0.5 if scaled else 1.0
        # Unscaled attention (T5's) has the factor in its query weights.
        gain = head_size**-0.5 / self.scale
        linear = functools.partial(Linear, dtype, head_size=head_size)
        self.query = linear(qkv_bias, gain, heads=heads * head_size, embed=width)
        self.key = linear(qkv_bias, kv_heads=kv_heads * head_size, embed=width)
        self.value = linear(qkv_bias, kv_heads=kv_heads * head_size, embed=width)
        self.output = linear(output_bias, embed=width, heads=heads * head_size)

    def empty_cache(self, batch: int, slots: int, *layers: int) -> KeysValues:
        shape = (*layers, batch, self.kv_heads, slots, self.head_size)
        return self.laid_out((jnp.zeros(shape, self._dtype), jnp.zeros(shape, self._dtype)))

    def laid_out(self, cached: KeysValues) -> KeysValues:
        """Split by row and by head."""
        axes = ("layer", "batch", "kv_heads")[5 - cached[0].ndim :]
        return self.partitioning.constrain(cached, *axes)

    def __call__(
        self,
        x: jax.Array,
        norm: Norm,
        view: View,
        cached: KeysValues | None = None,
        first_slot: jax.Array | None = None,
        layer: jax.Array | None = None,
    ) -> tuple[jax.Array, KeysValues | None]:
        """x [B, N, width], plus its self-attention; and the cache with x written from `first_slot`.

        A whole text needs no cache. With `layer`, `cached` is all layers', written in place.
        """
        linears = (self.query, self.key, self.value)
        queries, *new = Projection(linears, norm, view.rotation, gain=self.scale)(x)
        if cached is None or first_slot is None:
            return self._attend(x, queries, self._as_cache(new), view), None
        cached = self._stored(cached, new, first_slot, layer)
        if layer is None:
            return self._attend(x, queries, cached, view, partly_filled=True), cached
        keys, values = (lax.dynamic_index_in_dim(one, layer, keepdims=False) for one in cached)
        return self._attend(x, queries, (keys, values), view), cached

    def across(self, x: jax.Array, norm: Norm, source: KeysValues, view: View) -> jax.Array:
        """x, plus its attention to another text."""
        return self._attend(x, Projection((self.query,), norm, gain=self.scale)(x)[0], source, view)

    def remember(
        self, x: jax.Array, norm: Norm, view: View, cached: KeysValues, first_slot: jax.Array
    ) -> KeysValues:
        """Only the cache that a call would give."""
        new = Projection((self.key, self.value), norm, view.rotation)(x)
        return self._stored(cached, new, first_slot)

    def remember_source(self, encoded: jax.Array) -> KeysValues:
        return self._as_cache(Projection((self.key, self.value))(encoded))

    def _attend(
        self,
        x: jax.Array,
        queries: jax.Array,
        cached: KeysValues,
        view: View,
        partly_filled: bool = False,
    ) -> jax.Array:
        attend: Callable[..., jax.Array] = blockwise_attention if partly_filled else xla_attention
        if self._native:
            attend = native_attention
        elif self.fused and x.shape[1] >= FUSED_QUERIES and self.head_size in FUSED_HEAD_SIZES:
            attend = fused_attention
        mixed = attend(self._heads(queries), *cached, view.mask, view.bias)
        output = Projection((self.output,), residual=x, partitioning=self.partitioning)
        return output(mixed.reshape(queries.shape))[0]

    def _stored(
        self,
        cached: KeysValues,
        new: Sequence[jax.Array],
        first_slot: jax.Array,
        layer: jax.Array | None = None,
    ) -> KeysValues:
        keys, values = map(self._heads, new)
        if self._native:
            return native_store(cached, (keys, values), first_slot)
        return self.laid_out(xla_store(cached, (keys, values), first_slot, layer))

    def _as_cache(self, new: Sequence[jax.Array]) -> KeysValues:
        batch, count, _ = new[0].shape
        if self._native:
            return self._stored(self.empty_cache(batch, count), new, jnp.zeros(batch, jnp.int32))
        keys, values = map(self._heads, new)
        return self.laid_out(as_cache((keys, values), self._dtype))

    @property
    def _dtype(self) -> DTypeLike:
        return self.key.weight.get_value().dtype

    @property
    def _native(self) -> bool:
        return is_packed(self.query.weight.get_value())

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self.head_size)
