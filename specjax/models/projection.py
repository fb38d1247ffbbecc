"""A sublayer's matmuls with the steps around them, which packed weights run as one native call.

One call saves most of a small model's overhead. It also rounds each token in the same way whatever
the shape of the forward pass, which XLA does not, so that in bfloat16 speculative decoding gives
exactly the tokens of plain decoding.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import struct

from specjax.kernels.backend import CPU_XLA, Backend
from specjax.kernels.layouts import is_packed
from specjax.kernels.project import Matrix, NormParams, native_norm, native_project
from specjax.models.joining import Joined, Sublayer
from specjax.models.layers import ACTIVATIONS, Linear, Norm
from specjax.models.partitioning import UNSPLIT, Partitioning
from specjax.models.positions import Rotation, rotate


class Projection(struct.PyTreeNode):
    """Linear layers on one input, and the steps before and after them, in the order below.

    Calling it on [B, N, inputs] returns each layer's output. After an activation, only the first
    output is meaningful.

    Attributes:
        linears: The layers. Each is a `Linear` or, on an accelerator, a `Joined`.
        norm: Applied to the input.
        head_norms: Applied to each head of the first outputs, one norm for each output.
        rotation: RoPE, applied to every output but the last, which holds the values.
        head_size: The size of those outputs' heads, of which RoPE may rotate just a part.
        residual: Added to the first output, after `gain` and `activation`.
        real: [B, N] bool, or None. The outputs at other places are undefined. The native kernel
            skips rows of zeros, and needs this only where biases keep padding from being zero.
        gain: Multiplies the first output.
        activation: Applied to the first output, which is then multiplied by a second, if any.
        partitioning: How the layers are sharded.
        backend: The kernels to use.
    """

    linears: tuple[Any, ...]
    norm: Norm | None = None
    head_norms: tuple[Norm, ...] = ()
    rotation: Rotation | None = None
    residual: jax.Array | None = None
    real: jax.Array | None = None
    head_size: int | None = struct.field(pytree_node=False, default=None)
    gain: float = struct.field(pytree_node=False, default=1.0)
    activation: str | None = struct.field(pytree_node=False, default=None)
    partitioning: Partitioning = struct.field(pytree_node=False, default=UNSPLIT)
    backend: Backend = struct.field(pytree_node=False, default=CPU_XLA)

    def __call__(self, x: jax.Array) -> Sequence[jax.Array]:
        if watcher := _watcher.get():
            watcher(self, x)
        first = self.linears[0]
        native = isinstance(first, Linear) and is_packed(first.weight.get_value())
        return (_natively if native else _in_xla)(self, x)


Watcher = Callable[[Projection, jax.Array], None]
_watcher = contextvars.ContextVar[Watcher | None]("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Shows each projection and its input to `watcher`. That is of use only without `jit`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def add_to_residual(
    x: jax.Array, linear: Linear, inner: jax.Array, owner: Sublayer, real: jax.Array | None = None
) -> jax.Array:
    """Returns x + linear(inner). On a mesh, this is the sublayer's one all-reduce."""
    steps = Projection(
        (linear,), residual=x, real=real, partitioning=owner.partitioning, backend=owner.backend
    )
    if owner.output_norm is None:
        return steps(inner)[0]
    output = owner.partitioning.constrain(steps.replace(residual=None)(inner)[0], "batch")
    return x + normed(owner.output_norm, output, owner.backend.is_native)


def normed(norm: Norm, x: jax.Array, native: bool) -> jax.Array:
    """Applies `norm`, with the native kernel if `native` is set."""
    return _norm_natively(norm, x) if native else norm(x)


def _in_xla(steps: Projection, x: jax.Array) -> list[jax.Array]:
    scale, norm = None, steps.norm
    if norm is not None and norm.bias is None and steps.backend.platform == "gpu":
        # The matmul need not wait for the norm's sum, which fuses into the kernel that made x.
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
        ys[:-1] = (rotate(y, steps.rotation, steps.head_size) for y in ys[:-1])
    if steps.gain != 1:
        ys[0] *= steps.gain
    if steps.activation is not None:
        activated = ACTIVATIONS[steps.activation](ys[0])
        ys[0] = activated * ys[1] if len(ys) == 2 else activated
    if steps.residual is not None:
        # The residual stream is replicated over the model axis, so the all-reduce happens here.
        ys[0] = steps.residual + steps.partitioning.constrain(ys[0], "batch")
    return ys


def _with_gradient_of(reference: Callable, native: Callable) -> Callable:
    """Makes a native function differentiable, through an equivalent one in JAX."""
    function = jax.custom_jvp(native)
    function.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return function


def _bias_of(layer: Linear | Norm) -> jax.Array | None:
    return None if layer.bias is None else layer.bias.get_value()


def _norm_params(norm: Norm) -> NormParams:
    return NormParams(norm.weight.get_value(), _bias_of(norm), norm.epsilon)


@functools.partial(_with_gradient_of, _in_xla)
def _natively(steps: Projection, x: jax.Array) -> list[jax.Array]:
    matrices = [Matrix(one.weight.get_value(), one.outputs, _bias_of(one)) for one in steps.linears]
    for index, head_norm in enumerate(steps.head_norms):
        matrices[index] = matrices[index]._replace(head_norm=_norm_params(head_norm))
    norm = None if steps.norm is None else _norm_params(steps.norm)
    after = (steps.rotation, steps.gain, steps.activation, steps.residual, steps.head_size)
    has_bias = any(one is not None and one.bias is not None for one in (norm, *matrices))
    return list(native_project(x, matrices, norm, *after, steps.real if has_bias else None))


@functools.partial(_with_gradient_of, Norm.__call__)
def _norm_natively(norm: Norm, x: jax.Array) -> jax.Array:
    return native_norm(x, _norm_params(norm))
