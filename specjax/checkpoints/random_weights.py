"""The weights of `random:SHAPE`: uniform, with each weight's declared moments.

A value is a hash of the seed, the weight's path and its place. So any part can be made by itself,
on the host or on the device that is to hold it, and every mesh gets the same model.
"""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Index = tuple[slice, ...]
_PIECE = 2**16  # Values made at a time on the host, so that the temporaries stay in cache.


@dataclasses.dataclass(frozen=True)
class RandomWeights:
    seed: int

    def __call__(self, path: str, weight: nnx.Param, index: Index) -> np.ndarray:
        declared, salt = weight.get_value(), self._salt(path)
        *rows, columns = (np.arange(part.start, part.stop, dtype=np.uint32) for part in index)
        starts = rows[0] * np.uint32(declared.shape[-1]) if rows else np.zeros(1, np.uint32)
        array = np.empty((len(starts), len(columns)), declared.dtype)
        step = max(1, _PIECE // len(columns))
        for at in range(0, len(starts), step):
            places = starts[at : at + step, None] + columns
            array[at : at + step] = _values(places, salt, weight.moments)
        return array if rows else array[0]

    def on_devices(self, paths: Sequence[str], weight: nnx.Param) -> jax.Array:
        """`paths` has one entry, or one for each layer of a stacked weight."""
        declared = weight.get_value()
        salts = np.array([self._salt(path) for path in paths], np.uint32)
        return _maker(declared, weight.logical_axes[0] == "layer", weight.moments)(salts)

    def _salt(self, path: str) -> np.uint32:
        return np.random.SeedSequence([self.seed, zlib.crc32(path.encode())]).generate_state(1)[0]


@functools.lru_cache(maxsize=64)
def _maker(declared: jax.ShapeDtypeStruct, stacked: bool, moments: tuple[float, float]) -> Any:
    def make(salts: jax.Array) -> jax.Array:
        along = functools.partial(jax.lax.broadcasted_iota, jnp.uint32, declared.shape)
        places = along(declared.ndim - 1)
        if declared.ndim - stacked == 2:
            places += along(declared.ndim - 2) * declared.shape[-1]
        salt = salts.reshape(-1, *[1] * (declared.ndim - 1))
        return _values(places, salt, moments).astype(declared.dtype)

    return jax.jit(make, out_shardings=declared.sharding)


def _values(places: Any, salt: Any, moments: tuple[float, float]) -> Any:
    """In NumPy or JAX alike: rounds of multiplying by an odd number and folding the top down."""
    bits = places
    for odd in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits + salt) * np.uint32(odd)
        bits ^= bits >> 15
    mean, std = moments
    # The mean is added as a whole number, since a fused multiply-add would round differently.
    step = std * 12**0.5 / 2**20
    steps = (bits >> 12).astype(np.int32) + (round(mean / step) - 2**19)
    return steps.astype(np.float32) * np.float32(step)
