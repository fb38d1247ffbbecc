"""The attention layer that all families share."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike

from specjax.kernels.attention import native_attention, xla_attention
from specjax.kernels.matmul import is_packed
from specjax.kernels.store import KeysValues, as_cache, native_store, xla_store
from specjax.models.layers import Linear
from specjax.models.partitioning import UNSPLIT, Partitioning
from specjax.models.positions import rotate


class View(struct.PyTreeNode):
    """What N queries see of T keys. It is worked out once for all layers."""

    mask: jax.Array  # [B, N, T]
    bias: jax.Array | None = None  # [B or 1, H, N, T]
    rotation: tuple[jax.Array, jax.Array] | None = None


class Attention(nnx.Module):
    partitioning: Partitioning = UNSPLIT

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

    def remember(
        self,
        x: jax.Array,
        cached: KeysValues,
        first_slot: jax.Array,
        view: View | None = None,
        layer: jax.Array | None = None,
    ) -> KeysValues:
        """Writes the keys and values of `x` [B, N, width] from `first_slot` [B] on."""
        new = self._heads(self.key(x), view), self._heads(self.value(x), None)
        if self._native:
            return native_store(cached, new, first_slot)
        return self.laid_out(xla_store(cached, new, first_slot, layer))

    def remember_all(self, x: jax.Array, view: View | None = None) -> KeysValues:
        """A cache that holds just `x`."""
        if self._native:
            empty = self.empty_cache(*x.shape[:2])
            return self.remember(x, empty, jnp.zeros(len(x), jnp.int32), view)
        new = self._heads(self.key(x), view), self._heads(self.value(x), None)
        return self.laid_out(as_cache(new, self._dtype))

    def __call__(self, x: jax.Array, cached: KeysValues, view: View) -> jax.Array:
        queries = self._heads(self.query(x), view) * self.scale
        attend = native_attention if self._native else xla_attention
        mixed = attend(queries, *cached, view.mask, view.bias)
        return self.output(mixed.reshape(*x.shape[:2], -1))

    @property
    def _dtype(self) -> DTypeLike:
        return self.key.weight.get_value().dtype

    @property
    def _native(self) -> bool:
        return is_packed(self.query.weight.get_value())

    def _heads(self, x: jax.Array, view: View | None) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1, self.head_size)
        return x if view is None or view.rotation is None else rotate(x, view.rotation)
