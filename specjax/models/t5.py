"""T5 1.0 (ReLU, a tied and scaled head), and v1.1 or Flan-T5 (gated GELU, a separate head)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.core.records import Prefill, Tokens
from specjax.kernels.masks import AttentionMask
from specjax.models.attention import Attention, AttentionInputs
from specjax.models.blocks import Block, Stacked, Unrolled
from specjax.models.cache import Placement, Prefix
from specjax.models.config import Config
from specjax.models.layers import Embedding, Linear, Norm
from specjax.models.mlp import MLP
from specjax.models.positions import relative_buckets
from specjax.models.projection import normed
from specjax.models.transformer import EncoderDecoder


@dataclasses.dataclass(frozen=True)
class T5Config(Config):
    """T5's architecture, with the defaults of v1.1. `Config` describes the shared fields.

    Attributes:
        encoder_layers: The number of encoder layers; `layers` counts the decoder's.
        scale_output: Whether the head's input is divided by the square root of `width`.
        gated: Whether the feed-forward layer has a gate.
        activation: The feed-forward layer's activation, a key of `layers.ACTIVATIONS`.
        buckets: The number of relative-position buckets.
        max_distance: The distance from which all positions share the last bucket.
        start_token: The decoder's first input.
    """

    is_encoder_decoder = True

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    encoder_layers: int
    heads: int
    head_size: int = 64
    # Relative positions set no limit. This one bounds the encoder's memory, which grows as T².
    context_length: int = 4096
    tied: bool = False
    scale_output: bool = False
    gated: bool = True
    activation: str = "gelu_tanh"
    norm_epsilon: float = 1e-6
    buckets: int = 32
    max_distance: int = 128
    start_token: int = 0

    def build(self, dtype: DTypeLike) -> "T5":
        return T5(self, dtype)


class T5(EncoderDecoder):
    """An encoder-decoder with RMS norms and relative position biases (Raffel et al., 2020)."""

    config: T5Config
    encoder: Unrolled | Stacked

    def __init__(self, config: T5Config, dtype: DTypeLike) -> None:
        c = self.config = config
        norm = functools.partial(Norm, c.width, c.norm_epsilon)
        attention = functools.partial(
            Attention, dtype, c.width, c.heads, c.heads, c.head_size, scaled=False
        )
        mlp = functools.partial(MLP, dtype, c.width, c.mlp_width, c.activation, c.gated)

        self.embedding = nnx.data(
            None if c.tied else Embedding(dtype, vocab=c.vocab_size, embed=c.width)
        )
        self.encoder_bias = Embedding(jnp.float32, bucket=c.buckets, heads=c.heads)
        self.encoder = Unrolled(Block(norm, attention(), mlp()) for _ in range(c.encoder_layers))
        self.encoder_norm = norm()
        self.decoder_bias = Embedding(jnp.float32, bucket=c.buckets, heads=c.heads)
        self.blocks = Unrolled(
            Block(norm, attention(), mlp(), attention()) for _ in range(c.layers)
        )
        self.final_norm = norm()
        self.head = Linear(dtype, vocab=c.vocab_size, embed=c.width)

    def context(self, prompt: Tokens) -> Tokens:
        ones = jnp.ones(len(prompt.ids), jnp.int32)
        return Tokens(self.config.start_token * ones[:, None], ones)

    def encode(self, source: Tokens, recompute: bool = False) -> jax.Array:
        positions = jnp.arange(source.ids.shape[1])[None]
        ahead = positions[:, None, :] - positions[:, :, None]
        mask = AttentionMask(source.mask, source.length)
        inputs = AttentionInputs(mask, self._bias(self.encoder_bias, ahead, bidirectional=True))
        x = self.embed(source, positions)
        x, _ = self.encoder.forward(x, [inputs] * len(self.encoder), None, (), recompute)
        return normed(self.encoder_norm, x, self.is_native)

    def resume(
        self, prefix: Prefix, prompt: Tokens, room: int, hidden_layers: tuple[int, ...]
    ) -> Prefill:
        """The decoder has read nothing yet, so its hidden states are placeholders."""
        batch = len(prompt.ids)
        hidden = tuple(jnp.zeros((batch, 1, self.config.width)) for _ in hidden_layers)
        cache = self.empty_cache(batch, 1 + room, prefix.cache)
        return Prefill(cache, self.context(prompt), hidden, prefix.encoded)

    def attention_inputs(self, placement: Placement) -> list[AttentionInputs]:
        bias = self._bias(self.decoder_bias, placement.ahead, bidirectional=False)
        if self.straight_line:  # XLA would otherwise repeat the lookup in every layer.
            bias = jax.lax.optimization_barrier(bias)
        return [AttentionInputs(placement.mask, bias)] * self.config.layers

    def _bias(self, table: Embedding, ahead: jax.Array, bidirectional: bool) -> jax.Array:
        c = self.config
        buckets = relative_buckets(ahead, c.buckets, c.max_distance, bidirectional)
        if self.backend.platform == "tpu":  # A TPU would gather one row at a time.
            chosen, rows = jax.nn.one_hot(buckets, c.buckets), table.weight.get_value()
            return jnp.einsum("bntk,kh->bhnt", chosen, rows, precision="highest")
        return table.rows(buckets).transpose(0, 3, 1, 2)

    def head_input(self, x: jax.Array) -> jax.Array:
        scale = self.config.width**-0.5 if self.config.scale_output else 1
        return super().head_input(x) * scale
