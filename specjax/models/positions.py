"""Rotary position embeddings (RoPE), and T5's buckets of relative positions."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

Rotation = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines, each [B, N, 1, pairs].


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How RoPE's frequencies are lowered to extend a model's context.

    Attributes:
        kind: "linear" divides every frequency by `factor`. "llama3" divides only the low ones,
            and so does "yarn" (Peng et al., 2023). "longrope" has its own `divisors`.
        factor: The divisor.
        low_turns: A frequency that makes fewer turns than this over the original
            context is divided in full. It is `low_freq_factor` in transformers.
        high_turns: One that makes more turns than this is unchanged, and those between the two are
            interpolated. It is `high_freq_factor` in transformers.
        original_context: The context length before the extension.
        amplitude: Multiplies the cosines and sines.
        whole_bounds: For "yarn", whether the interpolation starts and ends at whole indices.
        divisors: For "longrope", one for each frequency. It is `short_factor` in transformers.
        long_divisors: Its `long_factor`, for positions past `original_context`. Decoding never goes
            there, so they are kept only for an export.
    """

    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    low_turns: float = 1.0
    high_turns: float = 4.0
    original_context: int = 8192
    amplitude: float = 1.0
    whole_bounds: bool = True
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()


def rope_frequencies(head_size: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """Returns RoPE's frequencies [head_size / 2], in radians per position."""
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if scaling is not None:
        kept = np.zeros_like(frequencies)
        if scaling.kind == "llama3":
            turns = scaling.original_context * frequencies / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_turns, scaling.high_turns], [0, 1])
        elif scaling.kind == "yarn":
            kept = _kept_by_yarn(head_size, theta, scaling)
        divisors = np.array(scaling.divisors or scaling.factor)
        frequencies = frequencies * (kept + (1 - kept) / divisors)
    return frequencies.astype(np.float32)


def _kept_by_yarn(head_size: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    """YaRN interpolates by a frequency's index, and not by its turns."""
    first, last = (
        head_size / 2 * math.log(scaling.original_context / (2 * math.pi * turns), theta)
        for turns in (scaling.high_turns, scaling.low_turns)
    )
    if scaling.whole_bounds:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def rope_rotation(
    positions: jax.Array, frequencies: np.ndarray, amplitude: float = 1.0
) -> Rotation:
    """Returns the cosines and sines for `positions` [B, N]."""
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    waves = jnp.cos(angles), jnp.sin(angles)
    if amplitude != 1:
        waves = amplitude * waves[0], amplitude * waves[1]
    # The barrier keeps XLA from recomputing them inside every layer.
    return jax.lax.optimization_barrier(waves)


def rotate(x: jax.Array, rotation: Rotation, head_size: int | None = None) -> jax.Array:
    """Applies RoPE to `x` [B, N, H × D], pairing two halves as transformers does.

    They are the halves of each head or, if `head_size` is larger than that, of its first part.
    """
    (cos, sin), pairs = rotation, rotation[0].shape[-1]
    heads = x.reshape(*x.shape[:2], -1, head_size or 2 * pairs)
    edges = [edge for edge in (pairs, 2 * pairs) if edge < heads.shape[-1]]
    first, second, *rest = jnp.split(heads, edges, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*halves, *rest], axis=-1).reshape(x.shape)


def relative_buckets(
    ahead: jax.Array, buckets: int, max_distance: int, bidirectional: bool
) -> jax.Array:
    """Returns T5's bucket for each relative position (Raffel et al., 2020).

    Short distances have a bucket each, and long ones share buckets on a log scale. The edges are
    computed on the host, so that no device's logarithm can move one, and counting the edges below a
    distance needs no gather.

    Args:
        ahead: Each key's position minus its query's, of any shape.
        buckets: The number of buckets.
        max_distance: The distance from which all keys share the last bucket.
        bidirectional: Whether half of the buckets are for keys after the query, as in an encoder.

    Returns:
        The buckets, with the shape of `ahead`.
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
