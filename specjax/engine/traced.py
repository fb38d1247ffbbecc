"""The functions that an engine compiles, over flat weights.

They are cached by the weights' structure, so that engines of one shape share their programs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax import core
from specjax.core import (
    Draft,
    History,
    Log,
    Model,
    Outcome,
    Output,
    Prefill,
    State,
    Tokens,
    Verifier,
)
from specjax.core.loop import room_for
from specjax.engine.resuming import Known, primed
from specjax.models.partitioning import UNSPLIT, Partitioning

Report = tuple[Log, jax.Array, jax.Array]  # The log, each row's `Finish`, and its output's length.


def partitioning_of(target: Model) -> Partitioning:
    """A model of the user's own need not have one."""
    return getattr(target, "partitioning", UNSPLIT)


@functools.lru_cache(maxsize=32)
def jit_start(structure: Any) -> Any:
    def start(
        weights: list[jax.Array],
        inputs: tuple,
        max_new_tokens: int,
        prefill: Prefill | None,
        known: Known,
        late: bool,
    ) -> State:
        target, drafter = primed(structure.unflatten(weights), known)
        prompt, key_data, sampling, stopping = inputs
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        state = core.start(
            target, drafter, prompt, keys, sampling, stopping, max_new_tokens, prefill
        )
        if late:  # XLA then drops the draft's reading of the prompt.
            state = state.replace(drafter_state=jax.tree.map(jnp.zeros_like, state.drafter_state))
        # The models lay out their own caches.
        own = {"cache": state.cache, "drafter_state": state.drafter_state}
        by_row = state.replace(**dict.fromkeys(own))
        return partitioning_of(target).constrain(by_row, "batch").replace(**own)

    return jax.jit(start, static_argnums=(2, 5))


@functools.lru_cache(maxsize=32)
def jit_join(structure: Any) -> Any:
    def join(weights: list, prompt: Tokens, history: History, log: Log, known: Known) -> Any:
        target, drafter = primed(structure.unflatten(weights), known)
        context = target.context(prompt)
        state = drafter.init(prompt, Prefill(None, context), room_for(drafter, log.token.shape[1]))
        zeros = jnp.zeros_like(context.ids[:, :1])
        round_so_far = Outcome(
            Draft(zeros[:, :0], None, zeros[:, 0]),
            Tokens(context.last[:, None], history.generated),
            Output(jnp.zeros((len(zeros), 1, target.vocab_size))),
            zeros,
            Tokens(log.token[:, :1], history.generated),
        )
        return drafter.update(state, round_so_far)

    return jax.jit(join)


@functools.lru_cache(maxsize=32)
def jit_prefill(structure: Any) -> Any:
    def prefill(weights: list[jax.Array], prompt: Tokens, room: int, layers: tuple) -> Prefill:
        return structure.unflatten(weights)[0].prefill(prompt, room, layers)

    return jax.jit(prefill, static_argnums=(2, 3))


@functools.lru_cache(maxsize=32)
def jit_run(structure: Any, verifier: Verifier, layout: tuple | None) -> Any:
    def run(weights: list[jax.Array], state: State, limits: jax.Array) -> tuple[State, Report]:
        target, drafter = structure.unflatten(weights)
        state = core.run(target, drafter, state, limits[0], verifier, limits[1])
        # Every host sees every row, and so all take the same decisions about stop strings.
        report = (state.log, state.finish, state.history.generated)
        return state, partitioning_of(target).constrain(report)

    # The state leaves as it came, down to how its shardings are spelt, or the next call compiles.
    shardings = None if layout is None else jax.tree.unflatten(*layout)
    return jax.jit(run, donate_argnums=1, out_shardings=(shardings, None))
