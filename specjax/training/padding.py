"""Pads texts to a few widths, so that training compiles few programs."""

from collections.abc import Sequence

import jax

from specjax.core import Tokens
from specjax.engine.packing import bucket, pack_prompts
from specjax.engine.tokenizing import TokenizedRequest
from specjax.models import SpeechConfig

MIN_WIDTH = 32


def width_for(tokens: int) -> int:
    """Returns a power of two, or one and a half times one, since padding costs as much as text."""
    power = bucket(tokens, MIN_WIDTH)
    return power * 3 // 4 if MIN_WIDTH < power * 3 // 4 >= tokens else power


def padded_prompts(
    rows: Sequence[TokenizedRequest], batch_size: int, speech: SpeechConfig | None
) -> Tokens:
    """Does `padded` for the rows' prompts, with their audio if the target's config is `speech`."""
    width = width_for(max(len(row.prompt) for row in rows))
    return jax.device_get(pack_prompts(rows, batch_size, width, speech))


def padded(sequences: Sequence[Sequence[int]], batch_size: int) -> Tokens:
    """Returns the sequences as NumPy arrays, with empty rows to fill the batch."""
    filled = [*sequences, *[()] * (batch_size - len(sequences))]
    return jax.device_get(Tokens.of(filled, width_for(max(map(len, filled)))))
