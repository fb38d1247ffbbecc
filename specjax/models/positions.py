"""Rotary embeddings, and T5's buckets of relative positions."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    kind: Literal["linear", "llama3"]
    factor: float
    # llama3 slows only the waves that turn fewer than `high_turns` times in the original context.
    low_turns: float = 1.0
    high_turns: float = 4.0
    original_context: int = 8192


def rope_frequencies(head_size: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """[head_size / 2] radians per position."""
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if scaling is not None:
        kept = np.zeros_like(frequencies)
        if scaling.kind == "llama3":
            turns = scaling.original_context * frequencies / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_turns, scaling.high_turns], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)


def rope_rotation(positions: jax.Array, frequencies: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines, [B, N, 1, head_size / 2]."""
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    # The barrier keeps XLA from working them out again inside every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:
    """x is [B, N, H × D]. Pairs a head's first half with its second, as the hub's weights do."""
    cos, sin = rotation
    first, second = jnp.split(x.reshape(*x.shape[:2], -1, 2 * cos.shape[-1]), 2, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).reshape(x.shape)


def relative_buckets(
    ahead: jax.Array, buckets: int, max_distance: int, bidirectional: bool
) -> jax.Array:
    """The bucket of a key that is `ahead` positions after its query.

    Near distances have a bucket each, and far ones share them on a log scale. Their edges are found
    on the host, so that no device's logarithm can move one, and counting them needs no gather.
    """
    per_side = buckets // 2 if bidirectional else buckets
    exact = per_side // 2
    distances = np.arange(exact, max_distance + 1)
    scale = np.log(distances / exact) / math.log(max_distance / exact)
    far = exact + (scale * (per_side - exact) + 1e-9).astype(np.int32)
    edges = distances[np.searchsorted(far, np.arange(exact + 1, per_side))].astype(np.int32)
    distance = jnp.abs(ahead) if bidirectional else jnp.maximum(-ahead, 0)
    bucket = jnp.minimum(distance, exact) + (distance[..., None] >= edges).sum(-1)
    return bucket + per_side * (ahead > 0) if bidirectional else bucket
