"""The two compiled programs of a target and drafter: reading prompts, and running rounds."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from specjax import core, machine
from specjax.checkpoints.fill import weight_bytes
from specjax.core import Drafter, Model, State, Verifier
from specjax.errors import InputError

logger = logging.getLogger(__name__)


class Programs:
    """Weights are flattened once, since doing so on every call would take longer than a round."""

    def __init__(self, target: Model, drafter: Drafter | None, verifier: Verifier) -> None:
        self._weights, structure = jax.tree.flatten((target, drafter))
        self._start, self._run = _jit_start(structure), _jit_run(structure, verifier)
        self._round_bytes = 3 * 4 * target.vocab_size * (1 if drafter is None else drafter.size + 1)
        self._fitting: set[tuple] = set()

    def start(self, *inputs: Any, max_new_tokens: int) -> State:
        """`core.start`, from the prompt on."""
        if (shape := (inputs[0].ids.shape, max_new_tokens)) not in self._fitting:
            self._require_room(self._start.eval_shape(self._weights, inputs, max_new_tokens))
            self._fitting.add(shape)
        return self._start(self._weights, inputs, max_new_tokens)

    def run(self, state: State, max_rounds: int) -> State:
        """`core.run`. The caches are reused in place, so the old state is spent."""
        return self._run(self._weights, state, np.int32(max_rounds))

    def _require_room(self, state: State) -> None:
        """An estimate from below: the state, and a round's logits, p and q."""
        batch, slots = state.history.tokens.ids.shape
        needed = weight_bytes(state.replace(keys=None)) + batch * self._round_bytes
        if needed > (free := machine.free_memory()):
            raise InputError(
                f"{batch} rows of up to {slots} tokens need {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB of memory is free; lower batch_size or max_new_tokens"
            )


# Cached by structure, so that engines of one shape share their programs.
@functools.lru_cache(maxsize=32)
def _jit_start(structure: Any) -> Any:
    def start(weights: list[jax.Array], inputs: tuple, max_new_tokens: int) -> State:
        target, drafter = structure.unflatten(weights)
        prompt, keys, sampling, stopping = inputs
        return core.start(target, drafter, prompt, keys, sampling, stopping, max_new_tokens)

    return jax.jit(start, static_argnums=2)


@functools.lru_cache(maxsize=32)
def _jit_run(structure: Any, verifier: Verifier) -> Callable[..., State]:
    def run(weights: list[jax.Array], state: State, max_rounds: jax.Array) -> State:
        target, drafter = structure.unflatten(weights)
        return core.run(target, drafter, state, max_rounds, verifier)

    return jax.jit(run, donate_argnums=1)


def enable_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the user has set up or turned off JAX's cache."""
    if (
        jax.config.values["jax_compilation_cache_dir"]
        or not jax.config.values["jax_enable_compilation_cache"]
    ):
        return
    folder = machine.cache_dir() / "programs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is read-only")
    except OSError as error:
        logger.warning("Compiled programs will not be kept (set SPECJAX_CACHE_DIR): %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
