"""Small networks that predict from a target's hidden states, through its own frozen head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.errors import InputError
from specjax.models.blocks import Block
from specjax.models.layers import Linear, Norm
from specjax.models.network import Network
from specjax.models.shapes import Config
from specjax.models.t5 import T5Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsConfig:
    target: Config
    target_name: str = ""
    target_checksum: int | None = None  # Of its final norm, which every dtype and mesh read alike.
    hidden_layers: tuple[int, ...] = (-1,)
    depth: int  # How many tokens ahead it was trained to draft.
    vocabulary: tuple[int, ...] = dataclasses.field(repr=False)  # What it proposes, and prompts'.

    def require_fit(self, target: object) -> None:
        """`target` is the config of the model to draft for."""

        def shape(config: object) -> str:
            names = ("layers", "width", "heads", "head_size", "vocab_size")
            sizes = (f"{name} {getattr(config, name)}" for name in names if hasattr(config, name))
            return f"{type(config).__name__.removesuffix('Config')} ({', '.join(sizes)})"

        if shape(target) != shape(self.target):
            raise InputError(
                f"the draft was trained for {self.target_name or 'another target'}, a "
                f"{shape(self.target)}, and cannot read the hidden states of a {shape(target)}; "
                "use that target, or train a draft for this one"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MedusaConfig(HeadsConfig):
    def build(self, dtype: DTypeLike) -> "Medusa":
        return Medusa(self, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadsConfig):
    def build(self, dtype: DTypeLike) -> "Eagle":
        return Eagle(self, dtype)


class Heads(Network):
    """Hidden states differ in scale by orders of magnitude, so each goes through a norm of its own.

    `final_norm` then brings the result to the scale that the target's head expects.
    """

    config: HeadsConfig

    def __init__(self, config: HeadsConfig) -> None:
        self.config = config
        self.hidden_norms = nnx.List(self._norm() for _ in config.hidden_layers)
        self.final_norm = self._norm()

    def normed(self, hidden: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(self.hidden_norms, hidden, strict=True)
        return jnp.concatenate([norm(x.astype(jnp.float32)) for norm, x in pairs], axis=-1)

    def _norm(self) -> Norm:
        return Norm(self.config.target.width, self.config.target.norm_epsilon)


class Medusa(Heads):
    """Cai et al. (2024). Head i looks i + 1 tokens further ahead than the target's own does.

    The paper gives each head a copy of the target's head to train. Here that is a square matrix in
    front of the frozen one, so that a round reads the vocabulary once, not once for each head.
    """

    def __init__(self, config: MedusaConfig, dtype: DTypeLike) -> None:
        super().__init__(config)
        width, heads = config.target.width, range(config.depth)
        square = functools.partial(Linear, dtype, embed=width, features=width)
        self.residual = nnx.List(square(bias=True, gain=0.3) for _ in heads)
        self.output = nnx.List(square() for _ in heads)

    def __call__(self, hidden: Sequence[jax.Array], head: int) -> jax.Array:
        x = self.normed(hidden)
        return self.final_norm(self.output[head](x + jax.nn.silu(self.residual[head](x))))


class Eagle(Heads):
    """One more block of the target's own family, in the manner of EAGLE-3 (Li et al., 2025).

    Its input at a position is that token and a feature of the position before: the target's fused
    hidden states, or, inside a draft, the block's own output. T5's also attends to the encoder's.
    """

    def __init__(self, config: EagleConfig, dtype: DTypeLike) -> None:
        super().__init__(config)
        target = config.target
        self.fuse = Linear(
            dtype, embed=target.width, features=len(config.hidden_layers) * target.width
        )
        self.token_norm, self.feature_norm = self._norm(), self._norm()
        self.mix = Linear(dtype, embed=target.width, features=2 * target.width)
        self.source_norm = nnx.data(self._norm() if isinstance(target, T5Config) else None)
        blocks: Any = dataclasses.replace(target, layers=1).build(dtype).blocks
        self.block: Block = blocks[0]

    def features(self, hidden: Sequence[jax.Array]) -> jax.Array:
        return self.fuse(self.normed(hidden))

    def inputs(self, embedded: jax.Array, features: jax.Array) -> jax.Array:
        both = jnp.concatenate([self.token_norm(embedded), self.feature_norm(features)], axis=-1)
        return self.partitioning.constrain(self.mix(both), "batch")
