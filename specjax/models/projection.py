"""The steps around a sublayer's matmuls. With packed weights they are one native call.

That saves most of a small model's overhead. It also fixes each row's rounding, where XLA's would
depend on the shape of the pass, so bfloat16 speculation gives plain decoding's very tokens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import struct

from specjax.kernels.backend import CPU_XLA, Backend
from specjax.kernels.layouts import is_packed
from specjax.kernels.project import Matrix, Normalising, native_norm, native_project
from specjax.models.joining import Joined, Sublayer
from specjax.models.layers import ACTIVATIONS, Linear, Norm
from specjax.models.partitioning import UNSPLIT, Partitioning
from specjax.models.positions import rotate


class Projection(struct.PyTreeNode):
    """Calling it gives each linear layer's output; see `_in_xla` for what else is done to them."""

    linears: tuple[Any, ...]  # Each is a `Linear`, or on an accelerator several, `Joined`.
    norm: Norm | None = None
    head_norms: tuple[Norm, ...] = ()  # For the first outputs: each head is normed by itself.
    rotation: tuple[jax.Array, jax.Array] | None = None
    residual: jax.Array | None = None
    gain: float = struct.field(pytree_node=False, default=1.0)
    activation: str | None = struct.field(pytree_node=False, default=None)
    partitioning: Partitioning = struct.field(pytree_node=False, default=UNSPLIT)
    backend: Backend = struct.field(pytree_node=False, default=CPU_XLA)

    def __call__(self, x: jax.Array) -> Sequence[jax.Array]:
        first = self.linears[0]
        native = isinstance(first, Linear) and is_packed(first.weight.get_value())
        return (_natively if native else _in_xla)(self, x)


def add_to_residual(x: jax.Array, linear: Linear, inner: jax.Array, owner: Sublayer) -> jax.Array:
    """x + linear(inner). On a mesh, that is where the sublayer's one all-reduce comes."""
    steps = Projection(
        (linear,), residual=x, partitioning=owner.partitioning, backend=owner.backend
    )
    return steps(inner)[0]


def normed(norm: Norm, x: jax.Array, native: bool) -> jax.Array:
    return _norm_natively(norm, x) if native else norm(x)


def _in_xla(steps: Projection, x: jax.Array) -> list[jax.Array]:
    scale, norm = None, steps.norm
    if norm is not None and norm.bias is None and steps.backend.platform == "gpu":
        # The matmul then does not wait for the norm's sum, which joins the kernel that made x.
        x, scale = x * norm.weight.get_value(), norm.scale(x)
    elif norm is not None:
        x = norm(x)
    # On accelerators, partial sums cross the mesh's links in the weights' dtype.
    narrow = steps.backend.straight_line and steps.partitioning.splits_weights
    ys: list[jax.Array] = []
    for linear in steps.linears:
        ys += linear(x, scale) if isinstance(linear, Joined) else [linear(x, narrow, scale)]
    for index, head_norm in enumerate(steps.head_norms):
        heads = ys[index].reshape(*x.shape[:-1], -1, head_norm.weight.get_value().size)
        ys[index] = head_norm(heads).reshape(ys[index].shape)
    if steps.rotation is not None:  # Queries and keys, but not the values that come last.
        ys[:-1] = (rotate(y, steps.rotation) for y in ys[:-1])
    if steps.gain != 1:
        ys[0] *= steps.gain
    if steps.activation is not None:
        activated = ACTIVATIONS[steps.activation](ys[0])
        ys[0] = activated * ys[1] if len(ys) == 2 else activated
    if steps.residual is not None:
        # The residual stream is whole on every device of a row, so the all-reduce comes here.
        ys[0] = steps.residual + steps.partitioning.constrain(ys[0], "batch")
    return ys


def _differentiated_as(reference: Callable, native: Callable) -> Callable:
    function = jax.custom_jvp(native)
    function.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return function


def _bias_of(layer: Linear | Norm) -> jax.Array | None:
    return None if layer.bias is None else layer.bias.get_value()


def _normalising(norm: Norm) -> Normalising:
    return Normalising(norm.weight.get_value(), _bias_of(norm), norm.epsilon)


@functools.partial(_differentiated_as, _in_xla)
def _natively(steps: Projection, x: jax.Array) -> list[jax.Array]:
    matrices = [Matrix(one.weight.get_value(), one.outputs, _bias_of(one)) for one in steps.linears]
    for index, head_norm in enumerate(steps.head_norms):
        matrices[index] = matrices[index]._replace(head_norm=_normalising(head_norm))
    norm = None if steps.norm is None else _normalising(steps.norm)
    after = (steps.rotation, steps.gain, steps.activation, steps.residual)
    return list(native_project(x, matrices, norm, *after))


@functools.partial(_differentiated_as, Norm.__call__)
def _norm_natively(norm: Norm, x: jax.Array) -> jax.Array:
    return native_norm(x, _normalising(norm))
