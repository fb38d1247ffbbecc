"""Whisper: GPT-2's blocks in an encoder-decoder, with two convolutions over a spectrogram."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from specjax.core import rows
from specjax.core.records import Prefill, Tokens
from specjax.errors import InputError
from specjax.kernels.masks import AttentionMask
from specjax.models.attention import Attention, AttentionInputs
from specjax.models.blocks import Block, Stacked, Unrolled
from specjax.models.cache import CrossKVCache, Prefix
from specjax.models.layers import Embedding, Linear, Norm
from specjax.models.mlp import MLP
from specjax.models.projection import Projection, normed
from specjax.models.speech import AudioPrompt, SpeechConfig
from specjax.models.transformer import EncoderDecoder

TAPS = 3  # The frames that a convolution reads.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig(SpeechConfig):
    """Whisper's architecture. `Config` and `SpeechConfig` describe the fields."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    context_length: int = 448
    tied: bool = True
    activation: str = "gelu"
    norm_epsilon: float = 1e-5

    @property
    def head_size(self) -> int:  # type: ignore[override]
        return self.width // self.heads

    def build(self, dtype: DTypeLike) -> "Whisper":
        return Whisper(self, dtype)


class Whisper(EncoderDecoder):
    """The speech model of Radford et al. (2022). Its prompt is an `AudioPrompt`."""

    config: WhisperConfig
    encoder: Unrolled | Stacked

    def __init__(self, config: WhisperConfig, dtype: DTypeLike) -> None:
        c = self.config = config
        norm = functools.partial(Norm, c.width, c.norm_epsilon, centred=True)
        mlp = functools.partial(MLP, dtype, c.width, c.mlp_width, c.activation, False, bias=True)

        def attention(to_audio: bool) -> Attention:
            shape = (c.width, c.heads, c.heads, c.head_size)
            layer = Attention(dtype, *shape, qkv_bias=True, output_bias=True)
            layer.key.bias, layer.packs_keys = None, to_audio
            return layer

        if c.encoder_layers:
            self.conv1 = Linear(dtype, True, embed=c.width, taps=TAPS * c.mel_bins)
            self.conv2 = Linear(dtype, True, embed=c.width, taps=TAPS * c.width)
            self.encoder_positions = Embedding(jnp.float32, position=c.frames // 2, embed=c.width)
            self.encoder = Unrolled(
                Block(norm, attention(True), mlp()) for _ in range(c.encoder_layers)
            )
            self.encoder_norm = norm()
        self.embedding = nnx.data(
            None if c.tied else Embedding(dtype, vocab=c.vocab_size, embed=c.width)
        )
        self.positions = Embedding(dtype, c.width**-0.5, position=c.context_length, embed=c.width)
        self.blocks = Unrolled(
            Block(norm, attention(False), mlp(), attention(True)) for _ in range(c.layers)
        )
        self.final_norm = norm()
        self.head = Linear(dtype, vocab=c.vocab_size, embed=c.width)

    def encode(self, source: Tokens, recompute: bool = False) -> jax.Array:
        c = self.config
        if not (isinstance(source, AudioPrompt) and source.features.shape[1:] == _window_of(c)):
            raise InputError(
                "Whisper's prompt is an AudioPrompt with features of shape "
                f"[B, {c.frames}, {c.mel_bins}]"
            )
        if not c.encoder_layers:
            assert source.encoded is not None
            return source.encoded.astype(jnp.float32)
        inputs = source.features, source.encoded_length
        if self.is_native and len(source.ids) > 1:  # One row's activations stay in the cache.
            return lax.map(lambda row: self._encode(row[0][None], row[1][None])[0], inputs)
        return self._encode(*inputs, recompute)

    def _encode(self, features: jax.Array, length: jax.Array, recompute: bool = False) -> jax.Array:
        x = self._convolve(self.conv2, self._convolve(self.conv1, features, 1), 2)
        x = self.partitioning.constrain(x + self.encoder_positions.weight.get_value(), "batch")
        inputs = AttentionInputs(AttentionMask(rows.first(length, x.shape[1]), length))
        x, _ = self.encoder.forward(x, [inputs] * len(self.encoder), None, (), recompute)
        return normed(self.encoder_norm, x, self.is_native) * inputs.mask.real[..., None]

    def _convolve(self, layer: Linear, x: jax.Array, stride: int) -> jax.Array:
        """Multiplies each frame [B, frames, channels], with its neighbours, by one matrix."""
        padded, frames = jnp.pad(x, ((0, 0), (1, 1), (0, 0))), x.shape[1]
        taps = [padded[:, tap : tap + frames : stride] for tap in range(TAPS)]
        steps = Projection((layer,), activation="gelu", backend=self.backend)
        return steps(jnp.concatenate(taps, axis=-1))[0]

    def resume(
        self, prefix: Prefix, prompt: Tokens, room: int, hidden_layers: tuple[int, ...]
    ) -> Prefill:
        """Detects any language that is not given, and reads the decoder's prompt."""
        context = self._with_languages(self.context(prompt), prefix.cache)
        cache = self.empty_cache(len(prompt.ids), prompt.ids.shape[1] + room, prefix.cache)
        read = context.replace(length=jnp.maximum(context.length - 1, 0))
        output, cache = self.extend(cache, read, hidden_layers=hidden_layers)
        return Prefill(self.commit(cache, read.length), context, output.hidden, prefix.encoded)

    def _with_languages(self, context: Tokens, source: CrossKVCache) -> Tokens:
        """The language is the likeliest one after the start token alone."""
        c, batch = self.config, len(context.ids)
        if not c.languages:
            return context
        is_start = context.mask & (context.ids == c.start_token)
        unknown = is_start & jnp.roll(is_start, 1, axis=1)

        def detected() -> jax.Array:
            start = Tokens(jnp.full((batch, 1), c.start_token), unknown.sum(1))
            logits = self.extend(self.empty_cache(batch, 1, source), start)[0].logits
            tokens = jnp.array(sorted(c.language_tokens))
            return jnp.where(unknown, tokens[logits[..., tokens].argmax(-1)], context.ids)

        return context.replace(ids=lax.cond(unknown.any(), detected, lambda: context.ids))

    def context(self, prompt: Tokens) -> Tokens:
        return Tokens(prompt.ids, prompt.length)

    def embed(self, tokens: Tokens, positions: jax.Array) -> jax.Array:
        # A draft can run past the table, but only at positions that are never emitted.
        return super().embed(tokens, positions) + self.positions.rows(positions)


def _window_of(config: WhisperConfig) -> tuple[int, int]:
    return config.frames, config.mel_bins
