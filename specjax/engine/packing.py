"""Requests as arrays. Sizes are rounded up to a few buckets, and each bucket compiles once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core import Sampling, Stopping, Tokens
from specjax.core.token_rules import TokenRules
from specjax.engine.tokenizing import TokenizedRequest
from specjax.models import AudioPrompt, SpeechConfig
from specjax.settings import Settings

SHORTEST_PROMPT_BUCKET = 64
SHORTEST_OUTPUT_BUCKET = 128
FEWEST_END_TOKENS = 7  # Which `Stopping.of` pads to 8.
FEWEST_RULES, SHORTEST_LOOK_BACK = 16, 4  # If there are any.
HINT = 16  # The most tokens that the host drafts for a row, from a prediction or a grammar.
FILLER = TokenizedRequest("", [], Settings(max_new_tokens=0, repetition_penalty=1.0), ())


class Shape(NamedTuple):
    """The sizes that a batch's programs are compiled for."""

    batch: int
    prompt: int
    new_tokens: int
    end_tokens: int = FEWEST_END_TOKENS
    rules: int = 0  # R and L of `TokenRules`. With 0, the programs have no code for rules.
    look_back: int = 0
    details: int = 0  # 1 if the programs log each token's `Details`.
    hint: int = 0  # `HINT` if the buffers have room for guided rounds.

    @property
    def length(self) -> int:
        """The tokens that a row has room for."""
        return self.prompt + self.new_tokens


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds a size up to a power of two."""
    return max(smallest, 1 << max(size - 1, 0).bit_length())


def shape_for(rows: int, prompt: int, new_tokens: int, batch_size: int, row_groups: int) -> Shape:
    """Rounds sizes up to their buckets. Each of a mesh's `row_groups` gets as many rows."""
    return Shape(
        math.ceil(min(bucket(rows), batch_size) / row_groups) * row_groups,
        bucket(prompt, SHORTEST_PROMPT_BUCKET),
        bucket(new_tokens, SHORTEST_OUTPUT_BUCKET),
    )


def shape_of(
    requests: Sequence[TokenizedRequest], batch_size: int, row_groups: int, rows: int | None = None
) -> Shape:
    """Returns the smallest shape that suits each request, with a row for each or so many `rows`."""
    prompt = max(len(request.prompt) for request in requests)
    new_tokens = max(request.max_new_tokens for request in requests)
    ends = max(FEWEST_END_TOKENS, *(len(request.end_tokens) for request in requests))
    shape = shape_for(rows or len(requests), prompt, new_tokens, batch_size, row_groups)
    details = any(one.settings.token_details or one.settings.top_logprobs for one in requests)
    hint = HINT * any(request.is_guided for request in requests)
    shape = shape._replace(end_tokens=bucket(ends + 1) - 1, details=int(details), hint=hint)
    ngrams = [len(rule.ngram) for request in requests for rule in request.rules]
    if longest := max([*ngrams, *map(_no_repeat, requests)]):
        count = bucket(max(len(request.rules) for request in requests), FEWEST_RULES)
        return shape._replace(rules=count, look_back=bucket(longest - 1, SHORTEST_LOOK_BACK))
    return shape


def coarse(shape: Shape, smallest: Shape, batch_size: int, row_groups: int) -> Shape:
    """Rounds a shape up to one of few: at least `smallest`, with rows in powers of 4."""
    rows = 4 ** math.ceil(math.log2(shape.batch / row_groups) / 2) * row_groups
    batch = shape_for(rows, 1, 1, min(rows, batch_size), row_groups).batch
    return Shape(batch, *map(max, shape[1:], smallest[1:]))


def pack_prompts(
    requests: Sequence[TokenizedRequest], batch: int, width: int, speech: SpeechConfig | None
) -> Tokens:
    """Returns the prompts [batch, width], with their audio if the target's config is `speech`."""
    tokens = Tokens.of([*(one.prompt for one in requests), *[[]] * (batch - len(requests))], width)
    if speech is None:
        return tokens
    features = np.zeros((batch, speech.frames, speech.mel_bins), np.float32)
    for row, request in zip(features, requests, strict=False):
        row[:] = request.audio.features() if request.audio else 0
    return AudioPrompt(tokens.ids, tokens.length, jax.device_put(features))


def pack_settings(
    requests: Sequence[TokenizedRequest], shape: Shape, speech: SpeechConfig | None
) -> tuple[np.ndarray, Sampling, Stopping]:
    """Returns the next arguments of `core.start`, with the keys as data. Filler ends the batch."""
    rows = [*requests, *[FILLER] * (shape.batch - len(requests))]
    settings: dict[str, Any] = {
        name: [vars(row.settings)[name] for row in rows] for name in vars(FILLER.settings)
    }
    timed = np.array(settings.pop("timestamps"))
    halves = np.array([divmod(row.seed, 2**32) for row in rows], np.uint32)
    shared = settings.keys() & {field.name for field in dataclasses.fields(Sampling)}
    ends = [[*row.end_tokens, *[-1] * (shape.end_tokens - len(row.end_tokens))] for row in rows]
    sampling = Sampling.of(shape.batch, **{name: settings[name] for name in shared})
    sampling = sampling.replace(details=bool(shape.details))
    if speech is not None:
        sampling = sampling.replace(timestamps=speech.timestamp_rules(jax.device_put(timed)))
    if shape.rules:
        rules, sizes = [row.rules for row in rows], list(map(_no_repeat, rows))
        sampling = sampling.replace(rules=TokenRules.of(rules, sizes, shape.rules, shape.look_back))
    # The halves are as in random.key(seed).
    return halves, sampling, Stopping.of(shape.batch, np.array(settings["max_new_tokens"]), ends)


def _no_repeat(request: TokenizedRequest) -> int:
    return request.settings.no_repeat_ngram_size or 0
