"""Gives values to a declared model, in the layout that its kernels want."""

import logging
import math
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.errors import InputError
from specjax.kernels import build
from specjax.kernels.matmul import pack

logger = logging.getLogger(__name__)

KERNELS = ("auto", "native", "xla")
ReadWeight = Callable[[str, nnx.Param], np.ndarray]  # From a weight's path and declaration.


def declared_weights(model: nnx.Module) -> dict[str, nnx.Param]:
    """Each weight by its path, such as `blocks.0.mlp.up.weight`."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    }


def weight_bytes(model: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def panel_width(kernel: str, dtype: str) -> int | None:
    """The width to pack weights to, or None if they stay plain for XLA."""
    if kernel not in KERNELS:
        raise InputError(f"kernel must be one of {', '.join(KERNELS)}, not {kernel!r}")
    applies = dtype == "bfloat16" and jax.default_backend() == "cpu"
    if kernel == "native" and not applies:
        raise InputError("the native kernel is for bfloat16 on a CPU; use kernel 'auto' or 'xla'")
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
        array = np.ascontiguousarray(read(path, weight), weight.get_value().dtype)
        if width is not None and array.dtype == jnp.bfloat16:
            array = pack(array, width)
            weight.set_metadata(logical_axes=(*weight.logical_axes, None, None))
        weight.set_value(jax.device_put(array).block_until_ready())


def random_weights(seed: int) -> ReadWeight:
    """Uniform values with each weight's declared moments. They depend on its path, not on order."""

    def read(path: str, weight: nnx.Param) -> np.ndarray:
        mean, std = weight.moments
        generator = np.random.default_rng([seed, zlib.crc32(path.encode())])
        array = np.empty(weight.get_value().shape, weight.get_value().dtype)
        for piece in np.array_split(array, 1 + array.size // 2**20):
            piece[...] = (generator.random(piece.shape, np.float32) - 0.5) * (std * 12**0.5) + mean
        return array

    return read
