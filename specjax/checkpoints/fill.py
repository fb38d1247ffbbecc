"""Gives values to a declared model, in the layout that its kernels and its mesh want."""

import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.checkpoints.random_weights import Index, RandomWeights
from specjax.errors import InputError
from specjax.kernels import build
from specjax.kernels.matmul import pack
from specjax.models.layers import declared_weights

logger = logging.getLogger(__name__)

KERNELS = ("auto", "native", "xla")
# A part of a weight, from its path, its declaration and a slice of each axis.
ReadWeight = Callable[[str, nnx.Param, Index], np.ndarray]


def weight_bytes(model: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def bytes_per_device(model: object) -> int:
    def shard(leaf: Any) -> tuple[int, ...]:
        return leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)

    return sum(math.prod(shard(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def checksum(weights: object) -> int:
    """Tells sets of weights apart. It is the sum of their bits, so no layout or mesh changes it."""
    return sum(int(_sum_of_bits(leaf)) for leaf in jax.tree.leaves(weights)) % 2**32


@jax.jit
def _sum_of_bits(array: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    return bits.sum(dtype=jnp.uint32)


def panel_width(kernel: str, dtype: str, on_mesh: bool = False) -> int | None:
    """The width to pack weights to, or None if they stay plain for XLA."""
    if kernel not in KERNELS:
        raise InputError(f"kernel must be one of {', '.join(KERNELS)}, not {kernel!r}")
    applies = dtype == "bfloat16" and jax.default_backend() == "cpu" and not on_mesh
    if kernel == "native" and not applies:
        raise InputError(
            "the native kernel is for bfloat16 on a CPU, with no mesh; use kernel 'auto' or 'xla'"
        )
    if kernel == "xla" or not applies:
        return None
    try:
        return build.load_library().panel_width
    except build.KernelUnavailableError as error:
        if kernel == "native":
            raise InputError(f"the native kernel is unavailable: {error}") from error
        logger.warning("Using plain XLA, which is slower than the native kernel: %s", error)
        return None


def fill(model: nnx.Module, read: ReadWeight, width: int | None) -> None:
    """Reads every weight into `model`, packing the bfloat16 matrices if `width` is given."""
    # Largest first: its temporary copies then come while memory is still empty.
    weights = sorted(declared_weights(model).items(), key=lambda item: -weight_bytes(item[1]))
    for path, weight in weights:
        declared = weight.get_value()
        paths = [path]
        if weight.logical_axes[0] == "layer":
            paths = [path.replace(".all.", f".{layer}.") for layer in range(len(declared))]
        if declared.sharding is None:
            array = _read_whole(read, path, weight, width)
        elif isinstance(read, RandomWeights):
            array = read.on_devices(paths, weight)
        else:
            array = _read_shards(read, paths, weight)
        weight.set_value(array.block_until_ready())


def _read_whole(read: ReadWeight, path: str, weight: nnx.Param, width: int | None) -> jax.Array:
    declared = weight.get_value()
    whole = tuple(slice(0, size) for size in declared.shape)
    array = np.ascontiguousarray(read(path, weight, whole), declared.dtype)
    if width is not None and array.dtype == jnp.bfloat16:
        weight.set_metadata(
            unpacked_shape=array.shape, logical_axes=(*weight.logical_axes, None, None)
        )
        array = pack(array, width)
    return jax.device_put(array)


def _read_shards(read: ReadWeight, paths: list[str], weight: nnx.Param) -> jax.Array:
    """A host reads only what its own devices hold, and keeps one such part at a time."""
    declared, stacked = weight.get_value(), weight.logical_axes[0] == "layer"
    holders: dict[tuple, list[jax.Device]] = {}
    for device, index in declared.sharding.addressable_devices_indices_map(declared.shape).items():
        bounds = tuple(
            part.indices(size)[:2] for part, size in zip(index, declared.shape, strict=True)
        )
        holders.setdefault(bounds, []).append(device)
    shards = []
    for bounds, devices in holders.items():
        part = np.empty([stop - start for start, stop in bounds], declared.dtype)
        index = tuple(slice(*pair) for pair in bounds[stacked:])
        for layer, path in zip(part if stacked else [part], paths, strict=True):
            layer[...] = read(path, weight, index)
        shards += [jax.device_put(part, device).block_until_ready() for device in devices]
    return jax.make_array_from_single_device_arrays(declared.shape, declared.sharding, shards)
