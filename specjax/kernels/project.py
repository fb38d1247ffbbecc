"""A fused native CPU kernel: a norm, the matmuls that share its output, and their epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.kernels.layouts import Weight
from specjax.kernels.quantization import Quantized

_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")  # In the order of project.h.
_NOTHING = np.zeros(0, np.float32)


class NormParams(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm. With no weight, there is no norm."""

    weight: jax.Array | None = None
    bias: jax.Array | None = None  # A bias makes it a LayerNorm, which subtracts the mean.
    epsilon: float = 0.0


class Matrix(NamedTuple):
    """One linear projection in a call of `native_project`."""

    weight: Weight  # It must be packed.
    outputs: int
    bias: jax.Array | None = None
    head_norm: NormParams = NormParams()  # An RMSNorm over each head of the output (QK-norm).


def native_project(
    x: jax.Array,
    matrices: Sequence[Matrix],
    norm: NormParams | None = None,
    rotation: tuple[jax.Array, jax.Array] | None = None,
    gain: float = 1.0,
    activation: str | None = None,
    residual: jax.Array | None = None,
    head_size: int | None = None,
    real: jax.Array | None = None,
) -> Sequence[jax.Array]:
    """Normalises `x`, multiplies it by each matrix, and applies the steps that follow.

    Each matrix's bias and head norm are applied first, and the other steps in the order of the
    arguments.

    Args:
        x: [..., in], the inputs.
        matrices: The projections, such as query, key and value, or gate and up.
        norm: The norm to apply to `x`, if any.
        rotation: RoPE's cosines and sines, each [..., 1, D / 2]. All outputs but the last are
            rotated.
        gain: A factor for the first output, such as the scale of the queries.
        activation: The name of an activation for the first output. If there are just two matrices,
            the result is then multiplied by the second output, as in a gated MLP.
        residual: [..., outputs] to add to the first output.
        head_size: The size of a head, if the rotation covers only its first D numbers.
        real: [...] bool. A row that is not real is padding, which costs nothing and gives zeros.

    Returns:
        A float32 array [..., outputs] for each matrix.
    """
    norm, (cos, sin) = norm or NormParams(), rotation or (None, None)
    rows, first = x.shape[:-1], matrices[0].outputs
    scales = [m.weight.scale if isinstance(m.weight, Quantized) else None for m in matrices]
    half = 1 if cos is None else cos.shape[-1]
    head_size = max(head_size or 0, 2 * half)
    if (cos is not None and any(m.outputs % head_size for m in matrices[:-1])) or (
        activation and matrices[-1].outputs != first
    ):
        raise ValueError(f"cannot rotate or gate outputs of {[m.outputs for m in matrices]}")

    arguments = [_sized(one, x.shape[-1:]) for one in (norm.weight, norm.bias)]
    arguments += [_sized(one, (*rows, 1, half)) for one in (cos, sin)]
    arguments.append(_sized(residual, (*rows, first)))
    arguments.append(np.zeros(0, bool) if real is None else _sized(real, rows))
    for matrix, scale in zip(matrices, scales, strict=True):
        values = matrix.weight.values if isinstance(matrix.weight, Quantized) else matrix.weight
        arguments += [values, *(_sized(one, (matrix.outputs,)) for one in (scale, matrix.bias))]
        arguments.append(_head_norm_weight(matrix))
    results = [jax.ShapeDtypeStruct((*rows, m.outputs), jnp.float32) for m in matrices]
    return jax.ffi.ffi_call("SpecjaxProject", results, vmap_method="sequential")(
        x.astype(jnp.float32),
        *arguments,
        epsilon=np.float32(norm.epsilon),
        head_epsilon=np.float32(matrices[0].head_norm.epsilon),
        gain=np.float32(gain),
        head_size=np.int32(head_size),
        activation=np.int32(_ACTIVATIONS.index(activation)),
    )


def native_norm(x: jax.Array, norm: NormParams) -> jax.Array:
    """Applies a norm to the last axis of `x` [..., width], which must be float32."""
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
    """Broadcasts to the shape that the C++ kernel will read. An empty array stands for None."""
    return _NOTHING if array is None else jnp.broadcast_to(array, shape)
