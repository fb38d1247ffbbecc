"""Gemma 2 and 3: Llama with a norm on each sublayer's output too, and soft caps or two RoPEs."""

import dataclasses
import functools

import jax
import numpy as np
from jax.typing import DTypeLike

from specjax.core import Tokens
from specjax.models.blocks import Unrolled
from specjax.models.layers import Norm
from specjax.models.llama import Llama, LlamaConfig, Rope


@dataclasses.dataclass(frozen=True)
class GemmaConfig(LlamaConfig):
    """Gemma's architecture. `LlamaConfig` describes the shared fields.

    Attributes:
        score_divisor: Attention's scores are divided by its square root.
        score_cap: The soft cap on those scores, if any.
        logit_cap: The soft cap on the logits, if any.
        head_norms: Whether each head's queries and keys have a norm.
        local_theta: If it is given, the windowed layers have this base for RoPE, and no scaling.
    """

    score_divisor: float = 256.0
    score_cap: float | None = None
    logit_cap: float | None = None
    head_norms: bool = False
    local_theta: float | None = None

    def rope_of(self, layer: int) -> Rope:
        if self.local_theta and self.has_window(layer):
            return self.local_theta, None
        return super().rope_of(layer)

    def build(self, dtype: DTypeLike) -> "Gemma":
        return Gemma(self, dtype)


class Gemma(Llama):
    """Its norms hold the whole factor, where a checkpoint holds that factor less 1."""

    config: GemmaConfig

    def __init__(self, config: GemmaConfig, dtype: DTypeLike) -> None:
        norm = functools.partial(Norm, epsilon=config.norm_epsilon)
        super().__init__(config, dtype, norm if config.head_norms else None)
        self.logit_cap = config.logit_cap
        # It was trained with the factor rounded to the weights' type.
        self.embedding_scale = float(np.asarray(config.width**0.5, dtype))
        assert isinstance(self.blocks, Unrolled)
        for block in self.blocks:
            attention = block.attention
            attention.scale, attention.score_cap = config.score_divisor**-0.5, config.score_cap
            attention.output_norm, block.mlp.output_norm = norm(config.width), norm(config.width)

    def embed(self, tokens: Tokens, positions: jax.Array) -> jax.Array:
        return super().embed(tokens, positions) * self.embedding_scale
