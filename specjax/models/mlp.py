"""The feed-forward sublayer."""

import jax
from flax import nnx
from jax.typing import DTypeLike

from specjax.models.joining import Sublayer
from specjax.models.layers import Linear, Norm
from specjax.models.projection import Projection, add_to_residual


class MLP(Sublayer):
    """A feed-forward layer, including its residual connection.

    Args:
        dtype: The type of the matrices.
        width: The size of the residual stream.
        hidden: The size of the hidden activations.
        activation: A key of `layers.ACTIVATIONS`.
        gated: Whether the hidden activations are activation(gate(x)) * up(x), as in SwiGLU, and not
            activation(up(x)).
        bias: Whether the projections have biases.
    """

    def __init__(
        self,
        dtype: DTypeLike,
        width: int,
        hidden: int,
        activation: str,
        gated: bool,
        bias: bool = False,
    ) -> None:
        self.activation, self.joinable = activation, ("gate", "up") if gated else ("up",)
        self.gate = nnx.data(Linear(dtype, bias, mlp=hidden, embed=width) if gated else None)
        self.up = Linear(dtype, bias, mlp=hidden, embed=width)
        self.down = Linear(dtype, bias, embed=width, mlp=hidden)

    def __call__(self, x: jax.Array, norm: Norm, real: jax.Array | None = None) -> jax.Array:
        """Returns x + mlp(norm(x)), for `x` of shape [B, N, width]. `real` is `Projection`'s."""
        linears = self.linears(*self.joinable)
        up = Projection(linears, norm, real=real, activation=self.activation, backend=self.backend)
        return add_to_residual(x, self.down, up(x)[0], self, real)
