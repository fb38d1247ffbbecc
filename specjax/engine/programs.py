"""The compiled programs of a target and drafter: reading prompts, and running rounds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.stages import Compiled

from specjax import core, machine
from specjax.checkpoints.fill import weight_bytes
from specjax.core import (
    Draft,
    Drafter,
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
from specjax.core.loop import is_coupled, room_for
from specjax.drafters import AutoDrafter
from specjax.engine.packing import Shape, pack
from specjax.engine.resuming import Known, nothing_known, primed, resumable
from specjax.errors import InputError
from specjax.models.partitioning import UNSPLIT, Partitioning

Report = tuple[Log, jax.Array, jax.Array]  # The log, each row's `Finish`, and its output's length.


def partitioning_of(target: Model) -> Partitioning:
    """A model of the user's own need not have one."""
    return getattr(target, "partitioning", UNSPLIT)


def _is_network(node: object) -> bool:
    return isinstance(node, nnx.Module)


class Programs:
    """Weights are flattened once, since doing so on every call would take longer than a round."""

    def __init__(self, target: Model, drafter: Drafter | None, verifier: Verifier) -> None:
        self.partitioning, self.verifier = partitioning_of(target), verifier
        self.structure: Any
        weights, self.structure = jax.tree.flatten((target, drafter))
        self.weights = [self._on_mesh(weight) for weight in weights]
        self.drafter: Any = drafter  # With what it has learnt so far.
        parts = jax.tree.leaves(drafter, _is_network)
        self._drafter_parts = [len(jax.tree.leaves(part)) for part in parts]
        self._target_leaves = len(weights) - sum(self._drafter_parts)
        self._start = _jit_start(self.structure)
        self._round_bytes = 3 * 4 * target.vocab_size * (1 if drafter is None else drafter.size + 1)
        self._outlines: dict[tuple, State] = {}
        self.resumable = resumable(target, drafter)
        self._blank = functools.cache(functools.partial(nothing_known, self.resumable))
        self.needs_costs = (
            isinstance(drafter, AutoDrafter) and drafter.costs is None and is_coupled(verifier)
        )
        self.can_start_late = (
            isinstance(drafter, AutoDrafter) and is_coupled(verifier) and len(self.resumable) == 2
        )

    @property
    def models(self) -> tuple[Model, Any]:
        """The target and the drafter, with every weight on the mesh."""
        return self.structure.unflatten(self.weights)

    def remember(self, state: State) -> None:
        """Lets the drafter keep what it has learnt from a finished batch.

        Only under a coupled verifier: under another, a seed's text would depend on earlier rows.
        """
        if not (hasattr(self.drafter, "remember") and is_coupled(self.verifier)):
            return
        drafter = self.drafter.remember(state.drafter_state)
        # Networks are slow to flatten, and seldom what has changed.
        parts = (jax.tree.leaves(one, _is_network) for one in (self.drafter, drafter))
        at = self._target_leaves
        for old, new, count in zip(*parts, self._drafter_parts, strict=True):
            for index, leaf in enumerate(jax.tree.leaves(new) if new is not old else (), at):
                on_mesh = self.partitioning.mesh is not None
                sharding = self.weights[index].sharding if on_mesh else None
                self.weights[index] = jax.device_put(leaf, sharding) if on_mesh else leaf
            at += count
        self.drafter = drafter

    def start(
        self,
        *inputs: Any,
        max_new_tokens: int,
        prefill: Prefill | None = None,
        known: Known | None = None,
        late: bool = False,
    ) -> State:
        """`core.start`, from the prompt on. If `late`, the drafter's part is left to `join`."""
        inputs, known = self.partitioning.place(inputs, "batch"), self._known(inputs[0], known)
        arguments = (inputs, max_new_tokens, prefill, () if prefill else known, late)
        self._outline(*arguments)
        return self._start(self.weights, *arguments)

    def outline(self, inputs: tuple, max_new_tokens: int) -> State:
        """The shapes of what `start` would give, if there is memory for it."""
        inputs = self.partitioning.place(inputs, "batch")
        return self._outline(inputs, max_new_tokens, None, self._known(inputs[0], None), False)

    def join(self, state: State, prompt: Tokens, known: Known | None) -> State:
        """Starts the drafter, in a `late` state that has run one round."""
        prompt, known = self.partitioning.place(prompt, "batch"), self._known(prompt, known)
        own = _jit_join(self.structure)(self.weights, prompt, state.history, state.log, known)
        return state.replace(drafter_state=own)

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        """The target's part of `start`, which several drafters can then share."""
        prompt = self.partitioning.place(prompt, "batch")
        read = _jit_prefill(self.structure)
        return jax.block_until_ready(read(self.weights, prompt, room, hidden_layers))

    def run(self, state: State, max_rounds: int, fewest_rows: int = 1) -> tuple[State, Report]:
        """`core.run`. The caches are reused in place, so the old state is spent."""
        return self._run_for(state)(
            self.weights, state, np.array([max_rounds, fewest_rows], np.int32)
        )

    def like(self, old: jax.Array, new: np.ndarray) -> jax.Array:
        """`new`, to take the place of `old` in a state without compiling anything."""
        if self.partitioning.mesh is None:
            return jax.device_put(new)
        return jax.make_array_from_callback(new.shape, old.sharding, new.__getitem__)

    def compile(self, shape: Shape) -> tuple[Compiled, Compiled, State]:
        """The two programs, for devices that need not be here, and the shapes of their state."""
        start, state = self.compile_start(shape)
        run = self._run_for(state).lower(self.weights, state, np.ones(2, np.int32))
        return start, run.compile(), state

    def compile_start(self, shape: Shape) -> tuple[Compiled, State]:
        inputs = filler = pack([], shape)
        if self.partitioning.mesh is not None:
            inputs = self.partitioning.place(jax.eval_shape(lambda: filler), "batch")
        start = self._start.lower(self.weights, inputs, shape.new_tokens, None, (), False).compile()
        return start, jax.tree.map(
            lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
            start.out_info,
            start.output_shardings,
        )

    def _known(self, prompt: Tokens, known: Known | None) -> Known:
        batch, width = prompt.ids.shape
        return known or (self._blank(width) if batch == 1 else ())

    def _outline(self, inputs: tuple, max_new_tokens: int, *rest: Any) -> State:
        key = (inputs[0].ids.shape, inputs[-1].end_tokens.shape, max_new_tokens)
        if key not in self._outlines:
            state = self._start.eval_shape(self.weights, inputs, max_new_tokens, *rest)
            self._require_room(state)
            self._outlines[key] = state
        return self._outlines[key]

    def _run_for(self, state: State) -> Any:
        if self.partitioning.mesh is None:
            return _jit_run(self.structure, self.verifier, None)
        leaves, parts = jax.tree.flatten(state)
        layout = (parts, tuple(leaf.sharding for leaf in leaves))
        return _jit_run(self.structure, self.verifier, layout)

    def _on_mesh(self, weight: Any) -> Any:
        """A drafter's own arrays, such as a table of counts, are copied to every device once."""
        if self.partitioning.mesh is None or isinstance(
            getattr(weight, "sharding", None), NamedSharding
        ):
            return weight
        return self.partitioning.place(weight if hasattr(weight, "shape") else np.asarray(weight))

    def _require_room(self, state: State) -> None:
        """An estimate from below: the state, and a round's logits, p and q."""
        batch, slots = state.history.tokens.ids.shape
        mesh = self.partitioning.mesh
        needed = weight_bytes(state.replace(keys=None)) + batch * self._round_bytes
        free = machine.free_memory(mesh) * (1 if mesh is None else mesh.size)
        if needed > free:
            raise InputError(
                f"{batch} rows of up to {slots} tokens need {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB of memory is free; lower batch_size or max_new_tokens"
            )


# Cached by structure, so that engines of one shape share their programs.
@functools.lru_cache(maxsize=32)
def _jit_start(structure: Any) -> Any:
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
def _jit_join(structure: Any) -> Any:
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
def _jit_prefill(structure: Any) -> Any:
    def prefill(weights: list[jax.Array], prompt: Tokens, room: int, layers: tuple) -> Prefill:
        return structure.unflatten(weights)[0].prefill(prompt, room, layers)

    return jax.jit(prefill, static_argnums=(2, 3))


@functools.lru_cache(maxsize=32)
def _jit_run(structure: Any, verifier: Verifier, layout: tuple | None) -> Any:
    def run(weights: list[jax.Array], state: State, limits: jax.Array) -> tuple[State, Report]:
        target, drafter = structure.unflatten(weights)
        state = core.run(target, drafter, state, limits[0], verifier, limits[1])
        # Every host sees every row, and so all take the same decisions about stop strings.
        report = (state.log, state.finish, state.history.generated)
        return state, partitioning_of(target).constrain(report)

    # The state leaves as it came, down to how its shardings are spelt, or the next call compiles.
    shardings = None if layout is None else jax.tree.unflatten(*layout)
    return jax.jit(run, donate_argnums=1, out_shardings=(shardings, None))
