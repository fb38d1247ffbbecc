"""A norm, matmuls that share its output, and the small steps after them, as one native call."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.kernels.layouts import Int8, Weight

_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")  # As project.h numbers them.
_NOTHING = np.zeros(0, np.float32)


class Normalising(NamedTuple):
    weight: jax.Array | None = None
    bias: jax.Array | None = None  # With one, the mean is taken out too.
    epsilon: float = 0.0


class Matrix(NamedTuple):
    weight: Weight  # Packed.
    outputs: int
    bias: jax.Array | None = None
    head_norm: Normalising = Normalising()  # An RMS norm, as wide as a head, for each of them.


def native_project(
    x: jax.Array,
    matrices: Sequence[Matrix],
    norm: Normalising | None = None,
    rotation: tuple[jax.Array, jax.Array] | None = None,
    gain: float = 1.0,
    activation: str | None = None,
    residual: jax.Array | None = None,
) -> Sequence[jax.Array]:
    """Each matrix's output for the normed x. After any `head_norm`, all but the last are rotated.

    The first is then multiplied by `gain`, activated (and multiplied by the second, if there are
    just two), and added to `residual`.
    """
    norm, (cos, sin) = norm or Normalising(), rotation or (None, None)
    rows, first = x.shape[:-1], matrices[0].outputs
    scales = [m.weight.scale if isinstance(m.weight, Int8) else None for m in matrices]
    half = 1 if cos is None else cos.shape[-1]
    if (cos is not None and any(m.outputs % (2 * half) for m in matrices[:-1])) or (
        activation and matrices[-1].outputs != first
    ):
        raise ValueError(f"cannot rotate or gate outputs of {[m.outputs for m in matrices]}")

    arguments = [_sized(one, x.shape[-1:]) for one in (norm.weight, norm.bias)]
    arguments += [_sized(one, (*rows, 1, half)) for one in (cos, sin)]
    arguments.append(_sized(residual, (*rows, first)))
    for matrix, scale in zip(matrices, scales, strict=True):
        values = matrix.weight.values if isinstance(matrix.weight, Int8) else matrix.weight
        arguments += [values, *(_sized(one, (matrix.outputs,)) for one in (scale, matrix.bias))]
        arguments.append(_head_norm_weight(matrix))
    results = [jax.ShapeDtypeStruct((*rows, m.outputs), jnp.float32) for m in matrices]
    return jax.ffi.ffi_call("SpecjaxProject", results, vmap_method="sequential")(
        x.astype(jnp.float32),
        *arguments,
        epsilon=np.float32(norm.epsilon),
        head_epsilon=np.float32(matrices[0].head_norm.epsilon),
        gain=np.float32(gain),
        activation=np.int32(_ACTIVATIONS.index(activation)),
    )


def native_norm(x: jax.Array, norm: Normalising) -> jax.Array:
    call = jax.ffi.ffi_call(
        "SpecjaxNormalise", jax.ShapeDtypeStruct(x.shape, jnp.float32), vmap_method="sequential"
    )
    weights = (_sized(one, x.shape[-1:]) for one in (norm.weight, norm.bias))
    return call(x, *weights, epsilon=np.float32(norm.epsilon))


def _head_norm_weight(matrix: Matrix) -> jax.typing.ArrayLike:
    weight, bias, _ = matrix.head_norm
    if weight is not None and (matrix.outputs % weight.size or bias is not None):
        raise ValueError(f"a head's norm must have no bias, and divide {matrix.outputs} outputs")
    return _NOTHING if weight is None else weight


def _sized(array: jax.Array | None, shape: tuple[int, ...]) -> jax.typing.ArrayLike:
    """The kernel trusts these shapes with raw pointers, and takes an empty array for none."""
    return _NOTHING if array is None else jnp.broadcast_to(array, shape)
