"""The feed-forward sublayer."""

import jax
from flax import nnx
from jax.typing import DTypeLike

from specjax.models.layers import Linear, Norm
from specjax.models.partitioning import UNSPLIT, Partitioning
from specjax.models.projection import Projection


class MLP(nnx.Module):
    partitioning: Partitioning = UNSPLIT

    def __init__(
        self,
        dtype: DTypeLike,
        width: int,
        hidden: int,
        activation: str,
        gated: bool,
        bias: bool = False,
    ) -> None:
        self.activation = activation
        self.gate = nnx.data(Linear(dtype, bias, mlp=hidden, embed=width) if gated else None)
        self.up = Linear(dtype, bias, mlp=hidden, embed=width)
        self.down = Linear(dtype, bias, embed=width, mlp=hidden)

    def __call__(self, x: jax.Array, norm: Norm) -> jax.Array:
        """x, plus what the layer makes of it normed."""
        linears = (self.up,) if self.gate is None else (self.gate, self.up)
        hidden = Projection(linears, norm, activation=self.activation)(x)[0]
        return Projection((self.down,), residual=x, partitioning=self.partitioning)(hidden)[0]
