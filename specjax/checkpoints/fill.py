"""Loads values into an abstract model, in the layout that its kernels and its mesh need."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.checkpoints.random_weights import Index, RandomWeights
from specjax.kernels.arena import Arena
from specjax.kernels.backend import CPU_XLA, Backend
from specjax.kernels.layouts import Weight, pack
from specjax.kernels.quantization import quantized, quantized_shape
from specjax.models.joining import Sublayer, sublayers
from specjax.models.layers import declared_weights
from specjax.models.precisions import precisions

# Reads part of a weight, given its path, its abstract parameter and a slice of each axis.
ReadWeight = Callable[[str, nnx.Param, Index], np.ndarray]


def weight_bytes(model: object) -> int:
    """Returns the size of all the arrays in a pytree, which may be abstract."""
    return sum(_bytes(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model))


def bytes_per_device(model: object) -> int:
    """Returns the size of one device's shards of the arrays in a pytree, which may be abstract."""

    def shard(leaf: jax.Array) -> tuple[int, ...]:
        return leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)

    return sum(_bytes(shard(leaf), leaf.dtype) for leaf in jax.tree.leaves(model))


def _bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize // (2 if dtype == jnp.uint4 else 1)


def checksum(weights: object) -> int:
    """Identifies a set of weights by the sum of their bits, which no layout or mesh changes."""
    return sum(int(_sum_of_bits(leaf)) for leaf in jax.tree.leaves(weights)) % 2**32


@jax.jit
def _sum_of_bits(array: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    return bits.sum(dtype=jnp.uint32)


def fill(
    model: nnx.Module,
    read: ReadWeight,
    backend: Backend = CPU_XLA,
    quantize: str = "none",
    advance: Callable[[float], object] = lambda _: None,
    importances: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Loads every weight of an abstract model, in place.

    Args:
        model: A module whose weights have shapes, and perhaps shardings, but no values.
        read: Reads a slice of a weight from a checkpoint.
        backend: The kernels that the model will use. Matrices are packed for the native kernel, and
            fused for an accelerator.
        quantize: "none", or the precision of the linear layers, which is lossy.
        advance: It is called with the bytes of each weight that has been loaded.
        importances: For int4, how much each input of a weight counts, by its path.
    """
    pending = {id(weight): (path, weight) for path, weight in declared_weights(model).items()}
    precision_of, arena = precisions(model, quantize, backend), Arena()

    def load(path: str, weight: nnx.Param) -> None:
        abstract, precision = weight.get_value(), precision_of.get(path, "none")
        importance = (importances or {}).get(path)
        if backend.is_native and abstract.dtype == jnp.bfloat16:
            set_packed(weight, pack(read_whole(read, path, weight), precision, arena, importance))
        else:
            array = _on_devices(read, path, weight)
            stored = array if precision == "none" else quantized(array, precision, importance)
            if precision == "int4" and abstract.sharding is not None:
                like = quantized_shape(abstract, precision)
                stored = jax.device_put(stored, jax.tree.map(lambda one: one.sharding, like))
            weight.set_value(jax.block_until_ready(stored))
        advance(weight_bytes(abstract))

    # Fused and large weights come first, while there is still memory for their temporary copies.
    joining = sublayers(model) if backend.straight_line else []
    for sublayer in sorted(joining, key=lambda one: -weight_bytes(one.to_join())):
        _join(sublayer, lambda weight: load(*pending.pop(id(weight))))
    for path, weight in sorted(pending.values(), key=lambda item: -weight_bytes(item[1])):
        load(path, weight)


def set_packed(weight: nnx.Param, packed: Weight) -> None:
    """Gives an abstract weight its value in the native kernel's layout."""
    axes = (*weight.logical_axes, None, None)
    weight.set_metadata(unpacked_shape=weight.get_value().shape, logical_axes=axes)
    weight.set_value(packed)


def _join(sublayer: Sublayer, load: Callable[[nnx.Param], None]) -> None:
    """Loads a sublayer's separate matrices and fuses them. They are freed on return."""
    for layer in sublayer.to_join().values():
        for weight in declared_weights(layer).values():
            load(weight)
    sublayer.join()
    jax.block_until_ready(sublayer.joined)


def _on_devices(read: ReadWeight, path: str, weight: nnx.Param) -> jax.Array:
    abstract, paths = weight.get_value(), [path]
    if weight.logical_axes[0] == "layer":
        paths = [path.replace(".all.", f".{layer}.") for layer in range(len(abstract))]
    if abstract.sharding is None:
        return jax.device_put(np.array(read_whole(read, path, weight), abstract.dtype, order="C"))
    if isinstance(read, RandomWeights):
        return read.on_devices(paths, weight)
    return _read_shards(read, paths, weight)


def read_whole(read: ReadWeight, path: str, weight: nnx.Param) -> np.ndarray:
    return read(path, weight, tuple(slice(0, size) for size in weight.get_value().shape))


def _read_shards(read: ReadWeight, paths: list[str], weight: nnx.Param) -> jax.Array:
    """Reads only the shards of this host's devices, and holds one in host memory at a time."""
    abstract, stacked = weight.get_value(), weight.logical_axes[0] == "layer"
    holders: dict[tuple, list[jax.Device]] = {}
    for device, index in abstract.sharding.addressable_devices_indices_map(abstract.shape).items():
        bounds = tuple(
            part.indices(size)[:2] for part, size in zip(index, abstract.shape, strict=True)
        )
        holders.setdefault(bounds, []).append(device)
    shards = []
    for bounds, devices in holders.items():
        part = np.empty([stop - start for start, stop in bounds], abstract.dtype)
        index = tuple(slice(*pair) for pair in bounds[stacked:])
        for layer, path in zip(part if stacked else [part], paths, strict=True):
            layer[...] = read(path, weight, index)
        shards += [jax.device_put(part, device).block_until_ready() for device in devices]
    return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, shards)
