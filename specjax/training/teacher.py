"""The frozen target: it writes text, and says what it would have made of any text."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from specjax.checkpoints.fill import checksum
from specjax.core import Tokens, rows
from specjax.engine import Engine
from specjax.engine.encoding import Row
from specjax.errors import InputError
from specjax.kernels import is_packed
from specjax.models import Transformer
from specjax.models.reading import decoder_text, logits_of, read
from specjax.training.cache import DiskCache
from specjax.training.lesson import Lesson, Wanted

PLACES_AT_A_TIME = 16  # Of the output, so that logits take little memory however long it is.


def written_by(engine: Engine, prompts: Sequence[Row]) -> list[list[int]]:
    outputs = []
    for update in engine.updates(prompts, streaming=False):
        assert update.completion is not None
        outputs.append(update.completion.tokens)
    return outputs


class Teacher:
    def __init__(self, engine: Engine, wanted: Wanted, cache: epath.Path | None) -> None:
        target: Any = engine.target
        self._engine, self._target, self._wanted = engine, target, wanted
        native = any(map(is_packed, jax.tree.leaves(target)))
        identity = f"{target.config} {checksum(target)} {native}" if cache else ""
        self._cache = DiskCache(cache, identity)

    def text(self, prompts: Sequence[Row]) -> list[list[int]]:
        asked = [(row.prompt, dataclasses.asdict(row.settings), row.end_tokens) for row in prompts]
        return self._cache.get(asked, lambda: written_by(self._engine, prompts))

    def lesson(self, prompt: Tokens, output: Tokens, keep: bool = True) -> Lesson:
        """As NumPy arrays. `keep` is for text that may come again."""

        def work_out() -> list[np.ndarray]:
            inputs = self._target.partitioning.place((prompt, output), "batch")
            arrays = jax.device_get(mark(self._target, *inputs, self._wanted))
            if not np.isfinite(arrays[1][np.asarray(output.mask)]).all():
                raise InputError("the target's logits are not finite, so it has nothing to teach")
            return arrays

        texts = [array.tolist() for array in jax.tree.leaves((prompt, output))]
        asked = (dataclasses.asdict(self._wanted), texts)
        arrays = self._cache.get(asked, work_out) if keep else work_out()
        return lesson_from(prompt, output, arrays, self._wanted)


def lesson_from(prompt: Tokens, output: Tokens, marks: Sequence[Any], wanted: Wanted) -> Lesson:
    top_ids, top_probs, *states = marks
    encoded = states.pop() if wanted.encoded else None
    return Lesson(prompt, output, top_ids, top_probs, tuple(states), encoded)


@functools.partial(jax.jit, static_argnums=3)
def mark(target: Transformer, prompt: Tokens, output: Tokens, wanted: Wanted) -> list[jax.Array]:
    """The arrays of a lesson, in order, whole on every device."""

    def likeliest(head_input: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = logits_of(target, head_input.swapaxes(0, 1)) / (wanted.temperature or 1.0)
        best, ids = rows.largest(logits, min(wanted.top_logits, target.vocab_size))
        probs = jnp.exp(best - jax.nn.logsumexp(logits, axis=-1, keepdims=True))
        return ids.swapaxes(0, 1), probs.swapaxes(0, 1)

    text, places = decoder_text(target, prompt, output)
    reading = read(target, prompt, text, (*wanted.hidden_layers, -1))
    *states, head_input = reading.hidden
    by_place = rows.take(head_input, places).swapaxes(0, 1)
    pieces = by_place.reshape(-1, PLACES_AT_A_TIME, *by_place.shape[1:])
    top = (jnp.concatenate(one).swapaxes(0, 1) for one in jax.lax.map(likeliest, pieces))
    states += [reading.encoded] if wanted.encoded and reading.encoded is not None else []
    dtype = target.head.weight.get_value().dtype
    return target.partitioning.constrain([*top, *(state.astype(dtype) for state in states)])
