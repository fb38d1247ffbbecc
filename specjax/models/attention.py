"""The attention layer that all families share."""

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike

from specjax.kernels.attention import native_attention, xla_attention
from specjax.kernels.matmul import is_packed
from specjax.kernels.store import KeysValues, native_store, xla_store
from specjax.models.layers import Linear
from specjax.models.positions import rotate


class View(struct.PyTreeNode):
    """What N queries see of T keys. It is worked out once for all layers."""

    mask: jax.Array  # [B, N, T]
    bias: jax.Array | None = None  # [B or 1, H, N, T]
    rotation: tuple[jax.Array, jax.Array] | None = None


class Attention(nnx.Module):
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
        self.query = Linear(dtype, qkv_bias, gain, heads=heads * head_size, embed=width)
        self.key = Linear(dtype, qkv_bias, kv_heads=kv_heads * head_size, embed=width)
        self.value = Linear(dtype, qkv_bias, kv_heads=kv_heads * head_size, embed=width)
        self.output = Linear(dtype, output_bias, embed=width, heads=heads * head_size)

    def empty_cache(self, batch: int, slots: int) -> KeysValues:
        shape = (batch, self.kv_heads, slots, self.head_size)
        dtype = self.key.weight.get_value().dtype
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def remember(
        self, x: jax.Array, cached: KeysValues, first_slot: jax.Array, view: View | None = None
    ) -> KeysValues:
        """Writes the keys and values of `x` [B, N, width] from `first_slot` [B] on."""
        new = self._heads(self.key(x), view), self._heads(self.value(x), None)
        return (native_store if self._native else xla_store)(cached, new, first_slot)

    def remember_all(self, x: jax.Array) -> KeysValues:
        """A cache that holds just `x`."""
        return self.remember(x, self.empty_cache(*x.shape[:2]), jnp.zeros(len(x), jnp.int32))

    def __call__(self, x: jax.Array, cached: KeysValues, view: View) -> jax.Array:
        queries = self._heads(self.query(x), view) * self.scale
        attend = native_attention if self._native else xla_attention
        mixed = attend(queries, *cached, view.mask, view.bias)
        return self.output(mixed.reshape(*x.shape[:2], -1))

    @property
    def _native(self) -> bool:
        return is_packed(self.query.weight.get_value())

    def _heads(self, x: jax.Array, view: View | None) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1, self.head_size)
        return x if view is None or view.rotation is None else rotate(x, view.rotation)
