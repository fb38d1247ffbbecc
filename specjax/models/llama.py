"""Llama. Qwen2 adds biases to queries, keys and values; Mistral adds a sliding window."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.models.attention import Attention, AttentionInputs
from specjax.models.blocks import Block, Unrolled
from specjax.models.cache import Placement
from specjax.models.config import Config
from specjax.models.layers import Embedding, Linear, Norm
from specjax.models.mlp import MLP
from specjax.models.positions import RopeScaling, Rotation, rope_frequencies, rope_rotation
from specjax.models.transformer import Transformer

NO_WINDOW = 2**30
Rope = tuple[float, RopeScaling | None] | None  # A base and a scaling, or no rotation at all.


@dataclasses.dataclass(frozen=True)
class LlamaConfig(Config):
    """Llama's architecture. `Config` describes the shared fields.

    Attributes:
        kv_heads: The number of key-value heads, which groups of query heads share.
        activation: The feed-forward layer's activation, a key of `layers.ACTIVATIONS`.
        rope_theta: The base of RoPE's frequencies.
        rope_scaling: How those frequencies are slowed for a longer context, if at all.
        qkv_bias: Whether the query, key and value projections have biases.
        output_bias: Whether attention's output projection has a bias.
        mlp_bias: Whether the feed-forward layer's projections have biases.
        window: How many keys a query sees in a sliding window, its own included.
        windowed_layers: The layers that have that window. None means all of them.
        rotary_fraction: The part of each head that RoPE rotates.
        unrotated_layers: The layers that have no RoPE.
    """

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int = 8192
    tied: bool = False
    activation: str = "silu"
    norm_epsilon: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    window: int | None = None
    windowed_layers: tuple[int, ...] | None = None
    rotary_fraction: float = 1.0
    unrotated_layers: tuple[int, ...] = ()
    mask_token: int | None = None

    def has_window(self, layer: int) -> bool:
        return bool(self.window) and (self.windowed_layers is None or layer in self.windowed_layers)

    def rope_of(self, layer: int) -> Rope:
        return None if layer in self.unrotated_layers else (self.rope_theta, self.rope_scaling)

    def attention_inputs(self, placement: Placement) -> list[AttentionInputs]:
        """Stacked layers select among the distinct ones, so all have the same structure."""
        size = int(self.head_size * self.rotary_fraction)

        @functools.cache
        def rotation(rope: Rope) -> Rotation:
            frequencies = rope_frequencies(size, *rope) if rope else np.zeros(size // 2, np.float32)
            amplitude = rope[1].amplitude if rope and rope[1] else 1.0
            return rope_rotation(placement.positions, frequencies, amplitude)

        @functools.cache
        def inputs(rope: Rope, has_window: bool) -> AttentionInputs:
            mask = placement.mask
            # The cache keeps every key, so a rejected draft pushes no needed one out.
            if self.window:
                mask = placement.windowed(self.window if has_window else NO_WINDOW)
            return AttentionInputs(mask, rotation=rotation(rope))

        return [inputs(self.rope_of(layer), self.has_window(layer)) for layer in range(self.layers)]

    def with_layers(self, layers: Sequence[int]) -> Self:
        def among(kept: Callable[[int], bool]) -> tuple[int, ...]:
            return tuple(new for new, old in enumerate(layers) if kept(old))

        return dataclasses.replace(
            self,
            layers=len(layers),
            windowed_layers=None if self.windowed_layers is None else among(self.has_window),
            unrotated_layers=among(self.unrotated_layers.__contains__),
        )

    def canonical(self) -> Self:
        windowed = tuple(filter(self.has_window, range(self.layers)))
        same = self.with_layers(range(self.layers))
        window = self.window if windowed else None
        return dataclasses.replace(same, window=window, windowed_layers=windowed)

    def build(self, dtype: DTypeLike) -> "Llama":
        return Llama(self, dtype)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        if scaling := fields.get("rope_scaling"):
            lists = {name: tuple(scaling.get(name, ())) for name in ("divisors", "long_divisors")}
            scaling = RopeScaling(**scaling | lists)
        return super().from_json({**fields, "rope_scaling": scaling})


class Llama(Transformer):
    """A decoder with RMS norms, rotary positions, grouped-query attention and a gated MLP.

    Args:
        config: The architecture.
        dtype: The type of the matrices and of the KV cache.
        head_norm: Makes a norm for each head's queries and keys, as in `Attention`.
    """

    config: LlamaConfig

    def __init__(
        self, config: LlamaConfig, dtype: DTypeLike, head_norm: Callable[[int], Norm] | None = None
    ) -> None:
        c = self.config = config
        norm = functools.partial(Norm, c.width, c.norm_epsilon)

        def block() -> Block:
            shape = (c.width, c.heads, c.kv_heads, c.head_size)
            attention = Attention(
                dtype, *shape, qkv_bias=c.qkv_bias, output_bias=c.output_bias, head_norm=head_norm
            )
            mlp = MLP(dtype, c.width, c.mlp_width, c.activation, gated=True, bias=c.mlp_bias)
            return Block(norm, attention, mlp)

        self.embedding = nnx.data(
            None if c.tied else Embedding(dtype, vocab=c.vocab_size, embed=c.width)
        )
        self.blocks = Unrolled(block() for _ in range(c.layers))
        self.final_norm = norm()
        self.head = Linear(dtype, vocab=c.vocab_size, embed=c.width)

    def attention_inputs(self, placement: Placement) -> list[AttentionInputs]:
        return self.config.attention_inputs(placement)
