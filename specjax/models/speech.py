"""What a speech model is to the rest of specjax: its config's fields, and its prompt."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from specjax.core.records import Prefill, Tokens
from specjax.core.timestamps import TimestampRules
from specjax.models.config import Config

SPEECH_PROMPT_TOKENS = 4  # The start, the language, the task and "no timestamps".


class AudioPrompt(Tokens):
    """A window of audio for the encoder, and the tokens that the decoder starts from.

    The start token in the place of a language's asks the model to detect the language.
    """

    features: jax.Array  # [B, frames, mel bins] float32, a log-mel spectrogram
    encoded: jax.Array | None = None  # [B, frames / 2, width], the target's encoding of it

    @property
    def encoded_length(self) -> jax.Array:
        return jnp.where(self.length > 0, self.features.shape[1] // 2, 0)

    def for_draft(self, target: Prefill) -> Self:
        """Adds the language that the target has detected, and its encoder's output."""
        return self.replace(ids=target.context.ids, encoded=target.encoded)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechConfig(Config):
    """The base of the config of a family whose input is audio, in Whisper's manner.

    Attributes:
        encoder_layers: The number of encoder layers. With 0, the model is a draft that reads the
            output of its target's encoder.
        start_token: The token before the language's.
        end_token: The first special token. Those below it are text.
        no_timestamps_token: It asks for text alone. The tokens above it are timestamps.
        previous_token: It starts any text that comes before `start_token`.
        mel_bins: The size of a frame of the spectrogram.
        frames: The frames in a window, of which there are 100 in a second.
        languages: The codes of the languages. An English-only model has none.
        language_tokens: Each one's token.
        task_tokens: The tokens for "transcribe" and "translate", if there are languages.
        latest_start: The most timestamps that an output's first one may skip; None is any number.
        language: The code of the language that a fine-tuned model assumes, if any.
        task: The task of a request that names none.
    """

    is_encoder_decoder: ClassVar[bool] = True

    encoder_layers: int
    start_token: int
    end_token: int
    no_timestamps_token: int
    previous_token: int
    mel_bins: int = 80
    frames: int = 3000
    languages: tuple[str, ...] = ()
    language_tokens: tuple[int, ...] = ()
    task_tokens: tuple[int, ...] = ()
    latest_start: int | None = 50
    language: str | None = None
    task: str = "transcribe"

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token + 1

    def timestamp_rules(self, wanted: jax.Array) -> TimestampRules:
        """Returns the rules of this vocabulary, for the rows that are `wanted` [B]."""
        skipped = self.vocab_size if self.latest_start is None else self.latest_start
        first = self.first_timestamp
        return TimestampRules(wanted, self.end_token, first, first + skipped)

    def without_encoder(self) -> Self:
        """Returns the config of a draft with this decoder, which shares its target's encoder."""
        return dataclasses.replace(self, encoder_layers=0)


def speech_config(model: object) -> SpeechConfig | None:
    """Returns a model's config if its input is audio, and otherwise None."""
    config = getattr(model, "config", None)  # A model of the user's own need not have one.
    return config if isinstance(config, SpeechConfig) else None
