"""The frozen target as a teacher: it decodes text of its own, and scores any other text."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from specjax.checkpoints.fill import checksum
from specjax.core import Tokens, rows
from specjax.core.verifiers import verify_tokens
from specjax.drafters.heads.losses import DistillBatch
from specjax.engine import Engine
from specjax.engine.completion import all_sound
from specjax.engine.tokenizing import TokenizedRequest
from specjax.errors import InputError
from specjax.models import AudioPrompt, Partitioning, Transformer
from specjax.models.reading import decoder_text, logits_of, read
from specjax.training.budget import BATCH_SHARE, Budget
from specjax.training.cache import DiskCache
from specjax.training.formats import CacheKeys
from specjax.training.padding import padded, padded_prompts
from specjax.training.recorder import ActivationRecorder, Recording
from specjax.training.teacher_outputs import TeacherOutputSpec

LOGITS_CHUNK = 16  # Output positions at a time, so that a long output's logits fit in memory.
STEPS_PER_CALL = 8  # Between these, the time is looked at.
# It gives the prompt as the target has read it, the output, and the spec's arrays.
_Compute = Callable[[], tuple[Tokens, Tokens, list[np.ndarray]]]


def decode_tokens(engine: Engine, prompts: Sequence[TokenizedRequest]) -> list[list[int]]:
    """Returns the tokens that `engine` generates for each prompt."""
    return [one.completion.tokens for one in engine.job(prompts) if one.completion]


def with_recorder(engine: Engine, spec: TeacherOutputSpec) -> Engine:
    """Returns an engine that decodes plainly, and records `spec` in its drafter's state."""
    target: Any = engine.target
    recorder = ActivationRecorder(spec, target.head.weight.get_value().dtype)
    return engine.replace(drafter=recorder, verifier=verify_tokens)


class Teacher:
    """Makes batches of NumPy arrays from the target's outputs, and caches them in `cache`.

    Under a limited `budget`, a batch that takes too long to write is cut short. It then depends on
    the machine's speed, so it is kept in memory and never in the cache.
    """

    def __init__(
        self,
        engine: Engine,
        spec: TeacherOutputSpec,
        cache: epath.Path | None,
        budget: Budget | None = None,
    ) -> None:
        self._target: Any = engine.target
        self._spec, self._engine = spec, with_recorder(engine, spec)
        self._cache = None if cache is None else DiskCache(cache)
        self._budget, self._was_cut = budget or Budget(0, 0), False
        self._cut: dict[str, DistillBatch] = {}

    @property
    def keeps_outputs(self) -> bool:
        """Whether a batch costs nothing the second time."""
        return self._cache is not None

    def require_room(self, groups: Iterable[Sequence[TokenizedRequest]], batch_size: int) -> None:
        """Checks now that all groups fit in memory, as the longest may come hours into a run."""
        shapes = (self._engine.shape_of(one)._replace(batch=batch_size) for one in groups)
        self._engine.runner.require_room(shapes)

    def decode(self, prompts: Sequence[TokenizedRequest], batch_size: int) -> DistillBatch:
        """Returns a batch of the text that the target generates for `prompts`."""
        prompt = padded_prompts(prompts, batch_size, self._engine.runner.speech)

        def compute() -> tuple[Tokens, Tokens, list[np.ndarray]]:
            shape = self._engine.shape_of(prompts)._replace(batch=batch_size)
            writing = self._engine.begin(prompts, shape)
            budget = self._budget
            end = budget.now() + BATCH_SHARE * budget.total if budget.is_limited else math.inf
            while writing.running:
                writing.advance(STEPS_PER_CALL)
                if budget.is_limited and budget.now() > end:
                    break
            rows, self._was_cut = list(filter(None, writing.slots)), bool(writing.running)
            all_sound(one.completion for one in rows if one.completion)
            output = padded([one.tokens for one in rows], batch_size)
            text, _ = jax.eval_shape(decoder_text, self._target, prompt, output)
            recording = _gathered(writing.state.drafter_state, self._target.partitioning)
            source, *widths = (one.ids.shape[1] for one in (prompt, text, output))
            if not isinstance(prompt, AudioPrompt):
                return prompt, output, recording.cut_to(source, *widths)
            heard = padded([vars(one)["prompt"] for one in rows], batch_size)  # With the languages.
            return prompt.replace(ids=heard.ids), output, recording.cut_to(None, *widths)

        if self._cut and (kept := self._cut.get(repr(prompts))):
            return kept
        batch = self._cached(prompt, compute, lambda: self._keys.decoded(prompts, batch_size))
        if self._was_cut and self.keeps_outputs:
            self._cut[repr(prompts)] = batch
        self._was_cut = False
        return batch

    def score(self, prompt: Tokens, output: Tokens, cached: bool = True) -> DistillBatch:
        """Returns a batch of the given text. Cache it only if the same text may come again."""

        def compute() -> tuple[Tokens, Tokens, list[np.ndarray]]:
            inputs = self._target.partitioning.place((prompt, output), "batch")
            arrays = jax.device_get(score_text(self._target, *inputs, self._spec))
            if not np.isfinite(arrays[1][np.asarray(output.mask)]).all():
                raise InputError("the target's logits are not finite on a text that it scored")
            return prompt, output, arrays

        if not cached:
            return self._spec.batch(*compute())
        text: list[Any] = [prompt.ids, prompt.length, output.ids, output.length]
        if isinstance(prompt, AudioPrompt):
            text.append(list(hashlib.sha256(np.asarray(prompt.features)).digest()))
        return self._cached(prompt, compute, lambda: self._keys.scored(list(map(np.asarray, text))))

    @functools.cached_property
    def _keys(self) -> CacheKeys:
        target, spec = self._target, self._spec
        return CacheKeys(
            target.config, checksum(target), target.is_native, spec.top_logits, spec.temperature
        )

    def _cached(
        self, prompt: Tokens, compute: _Compute, keys: Callable[[], list[str]]
    ) -> DistillBatch:
        """The keys omit the hidden layers, so a file also serves a run that reads fewer of them."""
        if self._cache is None:
            return self._spec.batch(*compute())
        names = self._spec.names

        def named() -> tuple[dict[str, Any], bool]:
            heard, output, arrays = compute()
            text = {"ids": output.ids, "length": output.length}
            text |= {"prompt": heard.ids} if isinstance(heard, AudioPrompt) else {}
            return dict(zip(names, arrays, strict=True)) | text, not self._was_cut

        kept: dict[str, Any] = self._cache.get(keys(), names, named)
        prompt = prompt.replace(ids=kept.get("prompt", prompt.ids))
        output = Tokens(kept["ids"], kept["length"])
        return self._spec.batch(prompt, output, [kept[name] for name in names])


@functools.partial(jax.jit, static_argnums=1)
def _gathered(recording: Recording, partitioning: Partitioning) -> Recording:
    return partitioning.constrain(recording)


@functools.partial(jax.jit, static_argnums=3)
def score_text(
    target: Transformer, prompt: Tokens, output: Tokens, spec: TeacherOutputSpec
) -> list[jax.Array]:
    """Returns the arrays of `spec.names` from one pass over the text, replicated on the mesh."""

    def top_of(head_input: jax.Array) -> list[jax.Array]:
        logits = logits_of(target, head_input.swapaxes(0, 1))
        return [one.swapaxes(0, 1) for one in spec.top_tokens(logits)]

    text, positions = decoder_text(target, prompt, output)
    reading = read(target, prompt, text, (*spec.hidden_layers, -1))
    *states, head_input = reading.hidden
    by_position = rows.take(head_input, positions).swapaxes(0, 1)
    chunks = by_position.reshape(-1, LOGITS_CHUNK, *by_position.shape[1:])
    top = (jnp.concatenate(one).swapaxes(0, 1) for one in jax.lax.map(top_of, chunks))
    states += [reading.encoded] if spec.encoded and reading.encoded is not None else []
    dtype = target.head.weight.get_value().dtype
    return target.partitioning.constrain([*top, *(state.astype(dtype) for state in states)])
