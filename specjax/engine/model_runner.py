"""The one part of the engine that touches devices: prefill, insert, decode and release."""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.stages import Compiled, Lowered

from specjax.core import Draft, Drafter, Model, Prefill, State, Tokens, Verifier, row_state
from specjax.core.details import Details
from specjax.core.loop import hidden_layers_of
from specjax.core.sampling import Stages
from specjax.core.traits import drafter_traits, is_coupled, model_traits, traits_of
from specjax.engine import programs, scoring, slots
from specjax.engine.launcher import Launcher
from specjax.engine.memory import require_room_for_state
from specjax.engine.packing import FILLER, Shape, pack_prompts, pack_settings
from specjax.engine.prefixes import CachedPrefix, resumable
from specjax.engine.programs import DeviceTraits, Variant
from specjax.engine.report import Report
from specjax.engine.tokenizing import TokenizedRequest
from specjax.kernels import quantization_of
from specjax.models.cache import KVCache, Prefix
from specjax.models.speech import speech_config
from specjax.system import machine

Tree = TypeVar("Tree")
EVERY_STAGE = Stages(True, True, True, True)
ALL = 2**31 - 1


class ModelRunner:
    """Holds a target's and a drafter's weights, and runs their compiled programs.

    Calls only dispatch work; `fetch` and `wait` wait for it. The weights are flattened once, since
    doing so in every call would take longer than a round.

    Attributes:
        speech: The target's config, if its input is audio.
        drafter: The drafter, with what it has remembered so far.
        auto: The drafter, if the host is to tell it what rounds cost; otherwise None.
        costs: Those costs, by the batch's size. A `CostProfiler` fills them in.
        resumable: The models that read prompts in chunks, and that the prefix cache serves.
        can_skip_draft: Whether a row can start before its draft model has read the prompt.
        rounds_by_timing: Whether timings decide in which round a row ends, on a device whose
            rounding follows the batch's shape.
    """

    def __init__(self, target: Model, drafter: Drafter | None, verifier: Verifier) -> None:
        device, traits = traits_of(target, DeviceTraits()), model_traits(target)
        self.partitioning, self.verifier, self.drafter = device.partitioning, verifier, drafter
        self.straight_line, self.resizable = traits.straight_line, traits.resizable
        self.vocab_size, self._has_encoder = target.vocab_size, target.is_encoder_decoder
        self.speech = speech_config(target)
        if self.speech and device.backend.is_native:
            machine.keep_freed_memory()
        self.structure: Any
        weights, self.structure = jax.tree.flatten((target, drafter))
        self.weights = [self._on_mesh(weight) for weight in weights]
        self._structures = self.structure.children()  # The target's and the drafter's.
        self._drafter_parts = [len(jax.tree.leaves(one)) for one in _parts_of(drafter)]
        self._start = programs.jit_start(self.structure)
        self.resumable, self.hidden_layers = resumable(target, drafter), hidden_layers_of(drafter)
        self._empty_prefixes: dict[tuple[int, int], Prefix | None] = {}

        self.auto = drafter_traits(drafter).auto_drafter if is_coupled(verifier) else None
        self.costs: dict[int, np.ndarray] = {}
        self.rounds_by_timing = self.auto is not None and self.straight_line
        on_one_cpu = not self.straight_line and self.partitioning.mesh is None
        self.can_skip_draft = self.auto is not None and len(self.resumable) == 2 and on_one_cpu

        self._on_gpu = device.backend.platform == "gpu" and not device.backend.on_cpu
        # cuBLAS takes no integer weight, so XLA would write out a bfloat16 copy in every pass.
        avoids_cublas = self._on_gpu and quantization_of((target, drafter))
        self._options = (("xla_gpu_cublas_fallback", False),) if avoids_cublas else ()
        nodes = 1 if drafter is None else drafter.size + 1
        self._round_bytes = 3 * 4 * target.vocab_size * nodes  # A row's logits, p and q.
        self._launcher = Launcher(self.partitioning.mesh, self.weights)
        self._abstract_states: dict[Shape, State] = {}

    @property
    def models(self) -> tuple[Model, Any]:
        """The target and the drafter, with every weight on the mesh."""
        return self.structure.unflatten(self.weights)

    def count_chunks(self, tokens: int, reused: int) -> int:
        """Returns how many chunks a prompt takes, of which the prefix cache has `reused` tokens."""
        size = self.resumable[0].chunk_size if self.resumable else None
        return -(-max(0, tokens - 1 - reused) // size) if size else int(reused < tokens)

    def prefill(
        self,
        request: TokenizedRequest | None,
        shape: Shape,
        prefixes: CachedPrefix = (),
        chunks: int = ALL,
        models: int = ALL,
    ) -> CachedPrefix:
        """Lets the `resumable` models read on in one prompt.

        Args:
            request: The request, or None for filler.
            shape: The shape of the batch that it will join.
            prefixes: What the models have read so far, if anything.
            chunks: The most chunks to read.
            models: How many of the models read, the target first.

        Returns:
            What each model has read now.
        """
        read = list(prefixes or [None] * len(self.resumable))
        for index, model in enumerate(self.resumable[:models]):
            if read[index] is None or model.chunk_size:  # An encoder has read all or nothing.
                program, *arguments = self._reading(index, request, shape, read[index], chunks)
                read[index] = self._launcher.call(program, 1, *arguments)
        return tuple(read)

    def start(
        self,
        requests: Sequence[TokenizedRequest],
        shape: Shape,
        prefill: Prefill | None = None,
        prefixes: CachedPrefix = (),
        with_draft: bool | None = None,
    ) -> State:
        """Returns a batch's state before its first round.

        Args:
            requests: Its first rows. The rest are filler.
            shape: The shape of the batch.
            prefill: The result of `prefill_target` for these requests, if that is done.
            prefixes: For a batch of one, the result of `prefill`, if that is done.
            with_draft: Whether the draft model reads the prompts, if it `can_skip_draft`. The rows
                draft nothing otherwise. By default, `wants_draft` decides.
        """
        if with_draft is None:
            with_draft = not requests or self.wants_draft(shape.batch)
        first = next(iter(requests), None)
        if shape.batch == 1 and not (prefill or prefixes):
            prefixes = self.prefill(first, shape, models=ALL if with_draft else 1)
        if prefixes and not with_draft:  # Zeros, so that the same program serves.
            program, *reading = self._reading(1, first, shape, None, ALL)
            prefixes = (prefixes[0], _zeros_like(self._launcher.result_of(program, *reading)))
        inputs = self.partitioning.place(self._inputs(requests, shape), "batch")
        arguments = self._starting(inputs, shape, prefill, prefixes, with_draft)
        self._abstract_state(shape, arguments)
        return self._with_costs(self._launcher.call(self._start, shape.batch, *arguments))

    def wants_draft(self, batch: int, load: int = 1) -> bool:
        """Returns whether the draft model should read the next prompts for a batch of that size.

        A server's `load` is how many of the rows are expected to stay in use.
        """
        if not self.can_skip_draft or (auto := drafter_traits(self.drafter).auto_drafter) is None:
            return True
        costs = self.costs.get(batch, auto.costs)
        if costs is None:
            return True
        pays = load == 1 or auto.pays_under_load(np.asarray(costs), load, batch)
        return pays and not auto.is_useless(np.asarray(costs))

    def prefill_target(
        self, requests: Sequence[TokenizedRequest], shape: Shape, room: int, layers: tuple[int, ...]
    ) -> Prefill:
        """Runs the target's part of `start`, which several drafters can then share."""
        prompt = self.partitioning.place(self._prompts(requests, shape), "batch")
        return programs.jit_prefill(self._structures[0])(self._weights_of(0), prompt, room, layers)

    def score(
        self,
        requests: Sequence[TokenizedRequest],
        outputs: Sequence[list[int]],
        shape: Shape,
        top: int,
    ) -> tuple[np.ndarray, ...]:
        """Returns the target's logprobs [B, T] of each request's given output.

        After them come the logprobs and the ids [B, T, top] of the likeliest tokens.
        """
        texts = self._prompts(requests, shape), scoring.padded_outputs(outputs, shape.batch)
        program, texts = (
            scoring.jit_score(self._structures[0]),
            self.partitioning.place(texts, "batch"),
        )
        found = self._launcher.call(program, shape.batch, self._weights_of(0), *texts, top)
        return tuple(map(np.asarray, found))

    def with_draft_cache(self, state: State, fresh: State) -> State:
        """Lets a state that started without its draft model use a `fresh` one's KV cache."""
        drafter_state = jax.tree.map(
            lambda old, new: new if isinstance(new, KVCache) else old,
            state.drafter_state,
            fresh.drafter_state,
            is_leaf=lambda part: isinstance(part, KVCache),
        )
        return state.replace(drafter_state=drafter_state.replace(unread=fresh.drafter_state.unread))

    def empty_batch(self, one: State, shape: Shape) -> State:
        """Returns a batch of filler rows, given any batch of one with the same lengths."""
        return self._with_costs(slots.add_rows(one, self.abstract_state(shape), 0))

    def insert(
        self, batch: State, one: State, slot: int, request: TokenizedRequest, shape: Shape
    ) -> State:
        """Starts a request in a slot, from `one`, the state of its prompt. `batch` is spent."""
        inputs = pack_settings([request], shape._replace(batch=1), self.speech)
        return slots.insert(batch, one, slot, self.partitioning.place(inputs))

    def restart(self, state: State, requests: Sequence[TokenizedRequest], shape: Shape) -> State:
        """Returns a copy of a state, with the seeds and sampling settings of these requests."""
        inputs = pack_settings(requests, shape, self.speech)[:2]
        return slots.restart(state, self.partitioning.place(inputs, "batch"))

    def resize(self, state: State, old: Shape, new: Shape) -> State:
        """Returns the same rows in a batch of another shape, which has at least as many slots."""
        require_room_for_state(self.abstract_state(new), self._round_bytes, self.partitioning.mesh)
        same_rows = new._replace(batch=old.batch)
        if bool(new.rules) != bool(old.rules):  # Then no running row has any.
            rules = self.partitioning.place(pack_settings([], same_rows, None)[1].rules, "batch")
            state = state.replace(sampling=state.sampling.replace(rules=rules))
        if new.details != old.details:  # Likewise, no running row wants them.
            details = Details.empty(*state.log.token.shape) if new.details else None
            state = state.replace(
                sampling=state.sampling.replace(details=bool(new.details)),
                log=state.log.replace(details=self.partitioning.place(details, "batch")),
            )
        if same_rows != old:
            state = slots.change_length(state, self.abstract_state(same_rows))
        if new != same_rows:
            state = slots.add_rows(state, self.abstract_state(new), old.batch)
        return self._with_costs(state)

    def keep_rows(self, state: State, kept: Sequence[int], shape: Shape) -> State:
        """Returns some of the rows in a batch with fewer slots, and otherwise the same shape."""
        return self._with_costs(slots.keep_rows(state, self.abstract_state(shape), kept))

    def decode(
        self, state: State, variant: Variant, max_rounds: int, fewest_rows: int = 1
    ) -> tuple[State, jax.Array]:
        """Dispatches `core.run`, for at most `MOST_ROUNDS`. The old state is spent.

        Returns:
            The new state, and a packed `Report` for `fetch`.
        """
        limits = np.array([min(max_rounds, programs.MOST_ROUNDS), fewest_rows], np.int32)
        program = self._run_for(state, variant)
        state, report = self._launcher.call(program, len(state.finish), self.weights, state, limits)
        report.copy_to_host_async()
        return state, report

    def propose(
        self, state: State, variant: Variant, hinted: np.ndarray
    ) -> tuple[State, Draft | None, list]:
        """Runs `guided.propose`, and waits for it. The old state is spent.

        Returns:
            The new state, the draft for `conclude`, and each row's drafted tokens and their
            parents. A placeholder's parent is -1.
        """
        if self.drafter is None:
            return state, None, [((), ())] * len(hinted)
        program = self._run_for(state, variant, programs.jit_propose)
        flags = self.partitioning.place(hinted, "batch")
        state, (draft, nodes) = self._launcher.call(
            program, len(hinted), self.weights, state, flags
        )
        return state, draft, np.asarray(nodes).tolist()

    def conclude(
        self,
        state: State,
        variant: Variant,
        draft: Draft | None,
        hints: Tokens | None,
        allowed: np.ndarray,
    ) -> tuple[State, jax.Array]:
        """Dispatches `guided.conclude`, and returns what `decode` does."""
        program = self._run_for(state, variant, programs.jit_conclude)
        guidance = self.partitioning.place((hints, allowed), "batch")
        return self._launcher.call(program, len(allowed), self.weights, state, draft, *guidance)

    def require_room_to_decode(self, state: State, variant: Variant) -> None:
        """Raises an `InputError` if the memory that is free now cannot hold a call of `decode`."""
        arguments = (self.weights, state, np.ones(2, np.int32))
        self._launcher.require_room(self._run_for(state, variant), len(state.finish), *arguments)

    def release(self, state: State, rows: Collection[int]) -> State:
        """Ends some rows, without waiting for a call that is in flight."""
        flags = self._like(state.finish, np.isin(np.arange(len(state.finish)), [*rows]))
        program = programs.jit_release(state.finish.sharding if self.partitioning.mesh else None)
        return state.replace(finish=program(state.finish, flags))

    def fetch(self, report: jax.Array, shape: Shape) -> Report:
        """Waits for a call of `decode`, and returns its new tokens."""
        return Report.unpacked(np.array(report), bool(shape.details))

    def wait(self, arrays: Tree) -> Tree:
        """Returns the arrays once they have been computed."""
        return jax.block_until_ready(arrays)

    def can_dispatch_ahead(self, requests: Iterable[TokenizedRequest]) -> bool:
        """Returns whether it pays to dispatch a call before the last one's tokens are read."""
        if self._on_gpu:  # The calling thread drives the loop, unless XLA has one of its own.
            return os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH") == "1"
        # Past a stop string, the call ahead is wasted. A CPU's round takes too long for that.
        return self.straight_line or not any(request.settings.stop for request in requests)

    def snapshot(self, state: State, row: int, slots: int) -> CachedPrefix:
        """Copies a row's first `slots` out of the KV caches of the `resumable` models."""
        owners = (state.cache, state.drafter_state)[: len(self.resumable)]
        return tuple(Prefix(row_state.snapshots(owner, row, slots)[0]) for owner in owners)

    def cut(self, prefixes: CachedPrefix, length: int, slots: int) -> CachedPrefix:
        """Returns the first `length` tokens of each prefix, in buffers of so many slots."""
        return tuple(prefix and prefix.cut(length, slots) for prefix in prefixes)

    def remember(self, state: State) -> None:
        """Lets the drafter keep what it has learnt from the rows that have finished.

        Only under a coupled verifier: under another, a seed's text would depend on earlier rows.
        """
        remember = drafter_traits(self.drafter).remember
        if remember is not None and is_coupled(self.verifier):
            self._replace_drafter(remember(state.drafter_state))

    def remember_output(self, prompt: list[int], output: list[int]) -> None:
        """Likewise, for a drafter that keeps each finished request's text."""
        remember = drafter_traits(self.drafter).remember_output
        if remember is not None and is_coupled(self.verifier) and output:
            self._replace_drafter(remember([] if self._has_encoder else prompt, output))

    def _replace_drafter(self, drafter: Drafter) -> None:
        at = self._structures[0].num_leaves
        # Networks are slow to flatten, and seldom what has changed.
        parts = zip(_parts_of(self.drafter), _parts_of(drafter), self._drafter_parts, strict=True)
        for old, new, count in parts:
            for index, leaf in enumerate(jax.tree.leaves(new) if new is not old else (), at):
                on_mesh = self.partitioning.mesh is not None
                sharding = self.weights[index].sharding if on_mesh else None
                self.weights[index] = jax.device_put(leaf, sharding) if on_mesh else leaf
            at += count
        self.drafter = drafter

    def configure_drafter(self, state: State, **fields: np.ndarray) -> State:
        """Sets fields of an adaptive drafter's state, without compiling anything."""
        old = state.drafter_state
        new = {name: self._like(vars(old)[name], value) for name, value in fields.items()}
        return state.replace(drafter_state=old.replace(**new))

    def variants(self, stages: Stages, batch: int) -> list[Variant]:
        """Returns the programs that may decode rows with those stages. The last drafts the most."""
        if not self.straight_line:
            return [Variant()]
        choices: Sequence[int | None] = self.auto.step_choices(batch) if self.auto else [None]
        return [Variant(stages, steps) for steps in choices]

    def best_steps(self, state: State) -> int | None:
        """Returns the draft steps for a state's first call. Each `Report` has the next call's."""
        if not self.rounds_by_timing:
            return None
        program = programs.jit_best_steps(self.structure)
        return int(program(self.weights, state.drafter_state, len(state.finish)))

    def abstract_state(self, shape: Shape) -> State:
        """Returns the shapes of a batch's state, with no values.

        Raises:
            InputError: Memory plainly cannot hold such a batch.
        """
        if shape in self._abstract_states:
            return self._abstract_states[shape]
        inputs = self.partitioning.place(self._inputs([], shape), "batch")
        return self._abstract_state(shape, self._starting(inputs, shape))

    def require_room(self, shapes: Iterable[Shape]) -> None:
        """Refuses the largest of the shapes, if memory plainly cannot hold it."""
        self.abstract_state(max(shapes, key=lambda shape: shape.batch * shape.length))

    def compile(self, shape: Shape) -> tuple[Compiled, Compiled, State]:
        """Compiles the prefill and the loop, for devices that need not be here.

        Returns:
            The two programs, and the shapes and shardings of their state.
        """
        start, state = self.compile_start(shape)
        return start, self.lower_run(state, EVERY_STAGE).compile(), state

    def compile_start(self, shape: Shape) -> tuple[Compiled, State]:
        """Compiles the prefill alone, and returns its state's shapes and shardings too."""
        inputs = filler = self._inputs([], shape)
        if self.partitioning.mesh is not None:
            inputs = self.partitioning.place(jax.eval_shape(lambda: filler), "batch")
        start = self._start.lower(*self._starting(inputs, shape)).compile()
        return start, jax.tree.map(
            lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
            start.out_info,
            start.output_shardings,
        )

    def lower_run(self, state: State, stages: Stages, platform: str | None = None) -> Lowered:
        """Lowers the loop, with its longest draft."""
        program = self._run_for(state, self.variants(stages, len(state.finish))[-1])
        traced = program.trace(self.weights, state, np.ones(2, np.int32))
        return traced.lower(lowering_platforms=platform and (platform,))

    def described_state(self, shape: Shape) -> State:
        """Returns a state's shapes and shardings. On one device, that needs no compiling."""
        if self.partitioning.mesh is not None and self.partitioning.mesh.size > 1:
            return self.compile_start(shape)[1]
        inputs = self.partitioning.place(jax.eval_shape(lambda: self._inputs([], shape)), "batch")
        state = self._start.eval_shape(*self._starting(inputs, shape))
        return self.partitioning.place(state)

    def _prompts(self, requests: Sequence[TokenizedRequest], shape: Shape) -> Tokens:
        return pack_prompts(requests, shape.batch, shape.prompt, self.speech)

    def _inputs(self, requests: Sequence[TokenizedRequest], shape: Shape) -> tuple:
        return self._prompts(requests, shape), *pack_settings(requests, shape, self.speech)

    def _reading(
        self, index: int, request: TokenizedRequest | None, shape: Shape, prefix: Any, chunks: int
    ) -> tuple:
        """Returns the program with which a resumable model reads on, and then its arguments."""
        model, layers = self.resumable[index], () if index else self.hidden_layers
        # As in `SharedIds`, id 0 stands in for the ids that a draft model lacks.
        request = request or FILLER
        ids = [token * (token < model.vocab_size) for token in request.prompt]
        prompt = self._prompts([dataclasses.replace(request, prompt=ids)], shape._replace(batch=1))
        prompt = self.partitioning.place(prompt, "batch")
        prefix = prefix or self._empty_prefix(index, shape.prompt, layers)
        program = programs.jit_read_prefix(self._structures[index], layers)
        return program, self._weights_of(index), prefix, prompt, np.int32(chunks)

    def _empty_prefix(self, index: int, slots: int, layers: tuple[int, ...]) -> Prefix | None:
        if (key := (index, slots)) not in self._empty_prefixes:
            make = functools.partial(self.resumable[index].empty_prefix, slots, layers)
            # Off a mesh nothing is compiled, and the layers share their zeros.
            empty = jax.jit(make)() if self.partitioning.mesh else _zeros_like(jax.eval_shape(make))
            self._empty_prefixes[key] = empty
        return self._empty_prefixes[key]

    def _weights_of(self, index: int) -> list[jax.Array]:
        """Returns the target's weights for index 0, and the drafter's for 1."""
        count = self._structures[0].num_leaves
        return self.weights[count:] if index else self.weights[:count]

    def _abstract_state(self, shape: Shape, arguments: tuple) -> State:
        if shape not in self._abstract_states:
            state = self._launcher.result_of(self._start, *arguments)
            require_room_for_state(state, self._round_bytes, self.partitioning.mesh)
            self._abstract_states[shape] = state
        return self._abstract_states[shape]

    def _starting(
        self,
        inputs: tuple,
        shape: Shape,
        prefill: Prefill | None = None,
        prefixes: CachedPrefix = (),
        with_draft: bool = True,
    ) -> tuple:
        """Returns the arguments of `programs.jit_start`."""
        draft_reads = np.bool_(with_draft) if self.can_skip_draft else None
        return self.weights, inputs, shape.new_tokens + shape.hint, prefill, prefixes, draft_reads

    def _with_costs(self, state: State) -> State:
        costs = self.costs.get(len(state.finish))
        return state if costs is None else self.configure_drafter(state, costs=costs)

    def _run_for(self, state: State, variant: Variant, jit: Any = programs.jit_run) -> Any:
        layout = self.partitioning.mesh and slots.layout_of(state)
        return jit(self.structure, self.verifier, variant, layout, self._options)

    def _like(self, old: jax.Array, new: np.ndarray) -> jax.Array:
        if self.partitioning.mesh is None:
            return jax.device_put(new)
        return jax.make_array_from_callback(new.shape, old.sharding, new.__getitem__)

    def _on_mesh(self, weight: Any) -> Any:
        """A drafter's own arrays, such as a table of counts, are copied to every device once."""
        is_array = isinstance(weight, jax.Array | jax.ShapeDtypeStruct)
        if self.partitioning.mesh is None or (
            is_array and isinstance(weight.sharding, NamedSharding)
        ):
            return weight
        return self.partitioning.place(weight if is_array else np.asarray(weight))


def _parts_of(drafter: Drafter | None) -> list:
    return jax.tree.leaves(drafter, lambda node: isinstance(node, nnx.Module))


def _zeros_like(shapes: Tree) -> Tree:
    zeros = functools.cache(lambda like: jax.device_put(np.zeros(like.shape, like.dtype)))
    return jax.tree.map(zeros, shapes)
