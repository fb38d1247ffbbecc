"""The feed-forward sublayer."""

import jax
from flax import nnx
from jax.typing import DTypeLike

from specjax.models.joining import Sublayer
from specjax.models.layers import Linear, Norm
from specjax.models.projection import Projection, add_to_residual


class MLP(Sublayer):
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

    def __call__(self, x: jax.Array, norm: Norm) -> jax.Array:
        """x, plus what the layer makes of it normed."""
        linears = self.linears(*self.joinable)
        hidden = Projection(linears, norm, activation=self.activation, backend=self.backend)(x)[0]
        return add_to_residual(x, self.down, hidden, self)
