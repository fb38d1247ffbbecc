"""The target's log-probabilities of given text, by teacher forcing."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specjax.core import Tokens, rows
from specjax.engine.packing import bucket
from specjax.engine.programs import Weights, partitioning_of

CHUNK = 32  # Tokens in one pass, so that a long text's logits fit in memory.


@dataclasses.dataclass(frozen=True)
class Scored:
    """The result of `Engine.score`.

    Attributes:
        tokens: The ids that were scored.
        logprobs: The target's log-probability of each, given the prompt and those before it.
        total: Their sum, which is the text's log-likelihood.
        top_logprobs: With the setting of that name, the likeliest ids at each position, with their
            log-probabilities.
    """

    tokens: list[int]
    logprobs: list[float]
    total: float
    top_logprobs: list[dict[int, float]] | None = None

    @classmethod
    def of(cls, tokens: list[int], top: int, columns: Sequence[np.ndarray]) -> Self:
        """Takes one row of the result of `ModelRunner.score`, and keeps `top` of the likeliest."""
        logprobs, *likeliest = (column[: len(tokens)].tolist() for column in columns)
        return cls(tokens, logprobs, sum(logprobs), first_of(top, *likeliest) if top else None)


def first_of(
    count: int, logprobs: list[list[float]], ids: list[list[int]]
) -> list[dict[int, float]]:
    """Pairs the first `count` of each position's likeliest ids with their logprobs."""
    return [
        dict(zip(some[:count], values, strict=False))
        for some, values in zip(ids, logprobs, strict=True)
    ]


def padded_outputs(outputs: Sequence[Sequence[int]], batch: int) -> Tokens:
    """Pads outputs to a batch whose width is a power of two, and a whole number of chunks."""
    filler: list[list[int]] = [[]] * (batch - len(outputs))
    return Tokens.of([*outputs, *filler], bucket(max(map(len, outputs)), CHUNK))


@functools.lru_cache(maxsize=32)
def jit_score(structure: Any) -> Any:
    """Returns the program that `ModelRunner.score` runs, for a target's `structure`."""

    def score(weights: Weights, prompt: Tokens, output: Tokens, top: int) -> tuple:
        target, (batch, width) = structure.unflatten(weights), output.ids.shape
        prefill = target.prefill(prompt, width + 1)
        inputs = jnp.concatenate([prefill.context.last[:, None], output.ids[:, :-1]], axis=1)

        def read(cache: Any, at: jax.Array) -> tuple[Any, tuple]:
            ids, wanted = (lax.dynamic_slice_in_dim(x, at, CHUNK, 1) for x in (inputs, output.ids))
            count = jnp.clip(output.length - at, 0, CHUNK)
            result, cache = target.extend(cache, Tokens(ids, count))
            logprobs = jax.nn.log_softmax(result.logits.astype(jnp.float32))
            likeliest = rows.largest(logprobs, top) if top else ()
            return target.commit(cache, count), (rows.pick(logprobs, wanted), *likeliest)

        chunks = lax.scan(read, prefill.cache, jnp.arange(0, width, CHUNK))[1]
        joined = (one.swapaxes(0, 1).reshape(batch, width, *one.shape[3:]) for one in chunks)
        return partitioning_of(target).constrain(tuple(joined))

    return jax.jit(score, static_argnums=3)
