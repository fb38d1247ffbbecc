"""The functions that a `ModelRunner` compiles, over flat lists of weights.

They are cached by the weights' structure, so that engines of one shape share their programs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax import core
from specjax.core import Draft, Finish, Model, Prefill, State, Tokens, Verifier, guided
from specjax.core.loop import room_for
from specjax.core.sampling import Stages
from specjax.core.traits import traits_of
from specjax.drafters.model import with_catch_up
from specjax.engine.prefixes import CachedPrefix, nodes_in, with_prefixes
from specjax.engine.report import Report
from specjax.engine.slots import Layout, shardings_of
from specjax.kernels import KernelTraits
from specjax.models import Transformer
from specjax.models.cache import Prefix
from specjax.models.partitioning import UNSPLIT, Partitioning

MOST_ROUNDS = 16  # In one call. The host then looks for new requests, and for Ctrl-C.
Weights = list[jax.Array]


class Variant(NamedTuple):
    """Which of a straight-line loop's programs runs. A CPU has only one, which branches instead."""

    stages: Stages | None = None
    steps: int | None = None  # The draft steps of an adaptive drafter.


@dataclasses.dataclass(frozen=True)
class DeviceTraits(KernelTraits):
    """The optional members of a `Model` that say where and how it runs."""

    partitioning: Partitioning = UNSPLIT


def partitioning_of(target: Model) -> Partitioning:
    """Returns how a model lies on its mesh. A model of the user's own need not have one."""
    return traits_of(target, DeviceTraits()).partitioning


@functools.lru_cache(maxsize=32)
def jit_read_prefix(structure: Any, hidden_layers: tuple[int, ...]) -> Any:
    """`Transformer.read_prefix`, for the one model in a target's or a drafter's `structure`."""

    def read_prefix(weights: Weights, prefix: Prefix, prompt: Tokens, chunks: jax.Array) -> Prefix:
        [model] = nodes_in(structure.unflatten(weights), Transformer)
        return model.read_prefix(prefix, prompt, chunks, hidden_layers)

    return jax.jit(read_prefix)


@functools.lru_cache(maxsize=32)
def jit_prefill(structure: Any) -> Any:
    """`Model.prefill`, for a target's `structure`."""

    def prefill(weights: Weights, prompt: Tokens, room: int, hidden_layers: tuple) -> Prefill:
        return structure.unflatten(weights).prefill(prompt, room, hidden_layers)

    return jax.jit(prefill, static_argnums=(2, 3))


@functools.lru_cache(maxsize=32)
def jit_start(structure: Any) -> Any:
    """`core.start`, from the packed `inputs`. Models that have `prefixes` read nothing more."""

    def start(
        weights: Weights,
        inputs: tuple,
        max_new_tokens: int,
        prefill: Prefill | None,
        prefixes: CachedPrefix,
        draft_reads: jax.Array | None = None,
    ) -> State:
        prompt, key_data, sampling, stopping = inputs
        target, drafter = with_prefixes(structure.unflatten(weights), prompt, prefixes, draft_reads)
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        state = core.start(
            target, drafter, prompt, keys, sampling, stopping, max_new_tokens, prefill
        )
        if draft_reads is not None:
            unread = jnp.full(len(prompt.ids), ~draft_reads)
            state = state.replace(drafter_state=state.drafter_state.replace(unread=unread))
        # The models lay out their own caches.
        opaque = {"cache": state.cache, "drafter_state": state.drafter_state}
        by_row = state.replace(**dict.fromkeys(opaque))
        return partitioning_of(target).constrain(by_row, "batch").replace(**opaque)

    return jax.jit(start, static_argnums=2)


@functools.lru_cache(maxsize=64)
def jit_run(
    structure: Any, verifier: Verifier, variant: Variant, layout: Layout, options: tuple
) -> Any:
    """`core.run`. It returns the new state and a packed `Report`. `options` are the compiler's."""

    def run(weights: Weights, state: State, limits: jax.Array) -> tuple[State, jax.Array]:
        target, drafter, before = _specialised(structure, weights, state, variant)
        after = core.run(target, drafter, before, limits[0], verifier, limits[1])
        width = MOST_ROUNDS * room_for(drafter, 0)
        report = _report(target, drafter, variant, before, after, width)
        return after.replace(sampling=state.sampling), report

    return _jit_on_state(run, layout, options)


@functools.lru_cache(maxsize=64)
def jit_propose(
    structure: Any, verifier: Verifier, variant: Variant, layout: Layout, options: tuple
) -> Any:
    """`guided.propose`. After the state come the draft, and a copy of its nodes for the host."""

    def propose(weights: Weights, state: State, hinted: jax.Array) -> tuple[State, tuple]:
        target, drafter, before = _specialised(structure, weights, state, variant)
        draft, after = guided.propose(target, with_catch_up(drafter), before, hinted, verifier)
        real = core.rows.first(draft.length, draft.tokens.shape[1])
        nodes = jnp.stack([draft.tokens, jnp.where(real, draft.parents, -1)], axis=1)
        on_every_host = partitioning_of(target).constrain(nodes)
        return after.replace(sampling=state.sampling), (draft, on_every_host)

    return _jit_on_state(propose, layout, options)


@functools.lru_cache(maxsize=64)
def jit_conclude(
    structure: Any, verifier: Verifier, variant: Variant, layout: Layout, options: tuple
) -> Any:
    """`guided.conclude`. It returns what `jit_run` does."""

    def conclude(
        weights: Weights,
        state: State,
        draft: Draft | None,
        hints: Tokens | None,
        allowed: jax.Array,
    ) -> tuple[State, jax.Array]:
        target, drafter, before = _specialised(structure, weights, state, variant)
        after = guided.conclude(target, drafter, before, draft, hints, allowed, verifier)
        report = _report(target, drafter, variant, before, after, allowed.shape[1])
        return after.replace(sampling=state.sampling), report

    return _jit_on_state(conclude, layout, options)


def _specialised(
    structure: Any, weights: Weights, state: State, variant: Variant
) -> tuple[Model, Any, State]:
    target, drafter = structure.unflatten(weights)
    if variant.steps is not None:
        drafter = drafter.with_steps(variant.steps)
    return target, drafter, state.replace(sampling=state.sampling.replace(stages=variant.stages))


def _report(
    target: Model, drafter: Any, variant: Variant, before: State, after: State, width: int
) -> jax.Array:
    batch = len(after.finish)
    steps = 0 if variant.steps is None else drafter.best_steps(after.drafter_state, batch)
    # Every host sees every row, and so all take the same decisions about stop strings.
    packed = Report.packed(after, before.history.generated, width, steps)
    return partitioning_of(target).constrain(packed)


def _jit_on_state(function: Any, layout: Layout, options: tuple) -> Any:
    """The state leaves as it came, down to its shardings' spelling, or the next call compiles."""
    shardings, compiling = (shardings_of(layout), None), dict(options)
    return jax.jit(function, donate_argnums=1, out_shardings=shardings, compiler_options=compiling)


@functools.lru_cache(maxsize=32)
def jit_best_steps(structure: Any) -> Any:
    """`AdaptiveDrafter.best_steps`, whole on every host."""

    def best_steps(weights: Weights, state: Any, batch: int) -> jax.Array:
        target, drafter = structure.unflatten(weights)
        return partitioning_of(target).constrain(drafter.best_steps(state, batch))

    return jax.jit(best_steps, static_argnums=2)


@functools.lru_cache(maxsize=32)
def jit_release(sharding: Any) -> Any:
    """Ends the rows that are flagged."""

    def release(finish: jax.Array, released: jax.Array) -> jax.Array:
        return jnp.where(released, jnp.int32(Finish.STOP), finish)

    return jax.jit(release, out_shardings=sharding)
