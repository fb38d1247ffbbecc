"""The attention layer that all families share.

B is the batch size, N the number of queries, T the number of keys and H the number of heads.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from specjax.kernels.dispatch import attend
from specjax.kernels.masks import AttentionMask
from specjax.kernels.panel_attention import panel_attention, panels_of
from specjax.kernels.store import KeysValues
from specjax.models.joining import Sublayer
from specjax.models.layer_cache import LayerCache
from specjax.models.layers import Linear, Norm
from specjax.models.positions import Rotation
from specjax.models.projection import Projection, add_to_residual


class AttentionInputs(struct.PyTreeNode):
    """What attention needs besides the hidden states, computed once for all layers.

    Attributes:
        mask: Which keys each query attends to.
        bias: [B or 1, H, N, T], added to the scores, as T5's relative positions are.
        rotation: RoPE's cosines and sines at the queries' positions.
    """

    mask: AttentionMask
    bias: jax.Array | None = None
    rotation: Rotation | None = None


class Attention(Sublayer):
    """Multi-head or grouped-query attention, including its residual connection.

    Args:
        dtype: The type of the matrices and of the KV cache.
        width: The size of the residual stream.
        heads: The number of query heads.
        kv_heads: The number of key-value heads, which must divide `heads`.
        head_size: The size of each head.
        scaled: Whether the scores are divided by the square root of `head_size`.
        qkv_bias: Whether the query, key and value projections have biases.
        output_bias: Whether the output projection has a bias.
        head_norm: Makes a norm of a given size. If set, one such norm is applied to each head's
            queries and another to its keys, after the projection and before RoPE (QK-norm).
        input_width: The size of the projections' input, if it is not `width`.
    """

    joinable: tuple[str, ...] = ("query", "key", "value")
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    score_cap: float | None = None  # A soft cap on the scores, as Gemma 2 has.
    packs_keys: bool = False  # It attends to a whole encoder, with `panel_attention` if native.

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
        head_norm: Callable[[int], Norm] | None = None,
        input_width: int | None = None,
    ) -> None:
        self.kv_heads, self.head_size = kv_heads, head_size
        self.scale = head_size**-0.5 if scaled else 1.0
        # T5 does not scale its scores, so its random query weights include the factor.
        gain = head_size**-0.5 / self.scale
        linear = functools.partial(Linear, dtype, head_size=head_size)
        inputs = input_width or width
        self.query = linear(qkv_bias, gain, heads=heads * head_size, embed=inputs)
        self.key = linear(qkv_bias, kv_heads=kv_heads * head_size, embed=inputs)
        self.value = linear(qkv_bias, kv_heads=kv_heads * head_size, embed=inputs)
        self.output = linear(output_bias, embed=width, heads=heads * head_size)
        if head_norm is not None:
            self.query_norm, self.key_norm = head_norm(head_size), head_norm(head_size)

    def empty_cache(self, batch: int, slots: int, *layers: int) -> LayerCache:
        """Allocates `slots` positions a row. `layers` is the leading size for stacked layers."""
        shape = (*layers, batch, self.kv_heads, slots, self.head_size)
        return self.sharded(LayerCache.empty(self.backend, shape, self._dtype))

    def sharded(self, cache: LayerCache) -> LayerCache:
        """Constrains a KV cache to be sharded by row and by key-value head."""
        axes = ("layer", "batch", "kv_heads")[5 - cache.buffers[0].ndim :]
        return self.partitioning.constrain(cache, *axes)

    def __call__(
        self,
        x: jax.Array,
        norm: Norm | None,
        inputs: AttentionInputs,
        cache: LayerCache | None = None,
        first_slot: jax.Array | None = None,
        layer: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, LayerCache | None]:
        """Applies self-attention, and writes the new keys and values to the KV cache.

        Args:
            x: [B, N, width], the residual stream.
            norm: The norm to apply to `x` first.
            inputs: The mask and the position information.
            cache: This layer's KV cache, or None if `x` is a whole sequence.
            first_slot: [B], the cache slot for each row's first token.
            layer: For stacked layers, this layer's index into a `cache` that holds them all.
            residual: The residual stream, if `x` is some other input.

        Returns:
            `x` plus the attention's output, and the updated cache if there is one.
        """
        names, real = ("query", "key", "value"), inputs.mask.real
        queries, *keys_values = self.project(x, norm, inputs.rotation, *names, real=real)
        x = x if residual is None else residual
        if cache is None or first_slot is None:
            return self._attend(x, queries, self._as_cache(keys_values), inputs), None
        cache = self.sharded(cache.written(self._by_head(keys_values), first_slot, layer))
        return self._attend(x, queries, cache, inputs, layer, partly_filled=True), cache

    def cross_attend(
        self,
        x: jax.Array,
        norm: Norm,
        cross_cache: LayerCache,
        inputs: AttentionInputs,
        layer: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `x` plus its attention to an encoder's keys and values; see `__call__`."""
        (queries,) = self.project(x, norm, None, "query", real=inputs.mask.real)
        return self._attend(x, queries, cross_cache, inputs, layer, partly_filled=layer is not None)

    def remember(
        self,
        x: jax.Array,
        norm: Norm | None,
        inputs: AttentionInputs,
        cache: LayerCache,
        first_slot: jax.Array,
    ) -> LayerCache:
        """Returns the cache that `__call__` would, without computing the attention."""
        keys_values = self.project(x, norm, inputs.rotation, "key", "value")
        return self.sharded(cache.written(self._by_head(keys_values), first_slot))

    def remember_source(self, encoded: jax.Array) -> LayerCache:
        """Projects an encoder's output [B, S, width] to the cross-attention KV cache."""
        return self._as_cache(self.project(encoded, None, None, "key", "value"))

    def project(
        self,
        x: jax.Array,
        norm: Norm | None,
        rotation: Rotation | None,
        *names: str,
        real: jax.Array | None = None,
    ) -> Sequence[jax.Array]:
        """Returns the named projections of `x`. A fused matrix computes all of its own."""
        asked = len(names)
        if self.joined is not None and names[0] in self.joined.names:
            names = self.joined.names
        norms = {"query": self.query_norm, "key": self.key_norm}
        projection = Projection(
            self.linears(*names),
            norm,
            tuple(one for one in map(norms.get, names) if one is not None),
            rotation,
            real=real,
            head_size=self.head_size,
            gain=self.scale if names[0] == "query" else 1.0,
            backend=self.backend,
        )
        return projection(x)[-asked:]

    def _attend(
        self,
        x: jax.Array,
        queries: jax.Array,
        cache: LayerCache,
        inputs: AttentionInputs,
        layer: jax.Array | None = None,
        partly_filled: bool = False,
    ) -> jax.Array:
        if self._has_panels:
            mixed = panel_attention(self._heads(queries), cache.buffers, inputs.mask)
        else:
            mixed = self._masked(queries, cache, inputs, layer, partly_filled)
        return add_to_residual(x, self.output, mixed.reshape(queries.shape), self, inputs.mask.real)

    def _masked(
        self,
        queries: jax.Array,
        cache: LayerCache,
        inputs: AttentionInputs,
        layer: jax.Array | None,
        partly_filled: bool,
    ) -> jax.Array:
        kernel: Callable[..., jax.Array] = functools.partial(
            attend, self.backend, partly_filled, cap=self.score_cap
        )
        if self.backend.is_fused and self.partitioning.mesh is not None:
            kernel = self._shard_mapped(kernel, inputs, stacked=layer is not None)
        bias = inputs.bias
        if bias is not None and bias.shape[-1] < cache.slots:  # The keys were padded to tiles.
            bias = jnp.pad(bias, [(0, 0)] * 3 + [(0, cache.slots - bias.shape[-1])])
        return kernel(self._heads(queries), cache.buffers, inputs.mask, bias, layer)

    def _shard_mapped(self, kernel: Callable, inputs: AttentionInputs, stacked: bool) -> Callable:
        """The compiler cannot partition a fused kernel, so each device calls it on its shard."""
        pieces = (len(inputs.mask.length), self.kv_heads)
        sharding = self.partitioning.sharding(("batch", "kv_heads"), pieces)
        (rows, heads), spec = sharding.spec, PartitionSpec
        queries, buffers = spec(rows, None, heads), spec(*[None] * stacked, rows, heads)
        bias = spec(rows if inputs.bias is not None and len(inputs.bias) > 1 else None, heads)
        specs = (queries, buffers, spec(rows), bias, spec())
        return jax.shard_map(
            kernel, mesh=sharding.mesh, in_specs=specs, out_specs=queries, check_vma=False
        )

    def _as_cache(self, keys_values: Sequence[jax.Array]) -> LayerCache:
        if self._has_panels:
            return LayerCache(panels_of(self._by_head(keys_values)), self.backend)
        cache = LayerCache.holding(self.backend, self._by_head(keys_values), self._dtype)
        return self.sharded(cache)

    @property
    def _has_panels(self) -> bool:
        return self.packs_keys and self.backend.is_native

    @property
    def _dtype(self) -> DTypeLike:
        return self.output.weight.get_value().dtype

    def _by_head(self, keys_values: Sequence[jax.Array]) -> KeysValues:
        keys, values = map(self._heads, keys_values)
        return keys, values

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self.head_size)
