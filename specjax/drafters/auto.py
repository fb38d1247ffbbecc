"""`k="auto"`: each round drafts as much as is likely to pay, and nothing if nothing is."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax import defaults
from specjax.core import (
    Draft,
    Drafter,
    Outcome,
    Prefill,
    Tokens,
    Tree,
    Turn,
    row_state,
    rows,
    verify_gumbel,
)
from specjax.core.protocols import DraftBudget
from specjax.core.traits import depth_of, drafter_traits

# What is believed of a place that has not been tried, and how many tries that belief is worth.
FIRST_CHANCE, NEXT_CHANCE, TRUST = 0.7, 0.9, 2.0
MEMORY = 0.995  # For each round. Failures fade, so a draft that was dropped gets another try.
ASSUMED_COST = 0.15  # Of a drafted token, in plain steps, where none has been measured.
ROW_TRUST, ROW_MEMORY = 3.0, 0.95  # The same two, for a row's own record. The first is in tokens.
ENOUGH_TRIES = 3.0  # A draft that has failed so often lately need not read a prompt.
LEAST_GAIN = 1.1  # A smaller speed-up would not make up for reading the prompts.


class Tally(struct.PyTreeNode):
    """How often each place of a draft was filled, and how often it was accepted; both [N]."""

    offered: jax.Array
    accepted: jax.Array

    def chances(self) -> jax.Array:
        """Returns each place's rate [N]. With few tries, it is a little below the one before."""
        chances, belief = [], jnp.float32(FIRST_CHANCE)
        for offered, accepted in zip(self.offered, self.accepted, strict=True):
            chances.append((accepted + TRUST * belief) / (offered + TRUST))
            belief = NEXT_CHANCE * chances[-1]
        return jnp.stack(chances)

    def tokens_by_size(self) -> jax.Array:
        """Returns the expected acceptance length [N + 1] with a draft of each size."""
        return 1 + jnp.cumulative_sum(self.chances(), include_initial=True)

    def after(self, outcome: Outcome) -> Self:
        size, emitted = self.offered.size, outcome.emitted
        offered = rows.first(outcome.nodes.length - 1, size)
        accepted = (outcome.path[..., None] == 1 + jnp.arange(size)) & emitted.mask[..., None]
        return self.replace(
            offered=MEMORY * self.offered + offered.sum(0),
            accepted=MEMORY * self.accepted + accepted.sum((0, 1)),
        )


class RowTally(struct.PyTreeNode):
    """How many of each row's drafted tokens were accepted, and how many `Tally` expected; [B]."""

    expected: jax.Array
    accepted: jax.Array

    def shares(self) -> jax.Array:
        """Returns each row's acceptance [B], as a multiple of the batch's."""
        return (self.accepted + ROW_TRUST) / (self.expected + ROW_TRUST)

    def after(self, outcome: Outcome, tally: Tally) -> Self:
        offered = rows.first(outcome.nodes.length - 1, tally.offered.size)
        return self.replace(
            expected=ROW_MEMORY * self.expected + (offered * tally.chances()).sum(1),
            accepted=ROW_MEMORY * self.accepted + jnp.maximum(outcome.emitted.length - 1, 0),
        )


class AutoState(struct.PyTreeNode):
    inner: Any
    tally: Tally  # Of all rows.
    costs: jax.Array  # [2, N + 1]: a round's time by its draft's size; if one row runs, and if all
    forced: jax.Array  # If it is not -1, every draft gets this size, as when rounds are timed.
    by_row: RowTally | None
    unread: jax.Array | None  # [B] bool: the draft model has not read this row's prompt.

    def insert(self, one: Self, row: jax.Array) -> Self:
        by_row, unread = row_state.put((self.by_row, self.unread), (one.by_row, one.unread), row)
        inner = row_state.insert(self.inner, one.inner, row)
        return self.replace(inner=inner, by_row=by_row, unread=unread)


class AutoDrafter(struct.PyTreeNode):
    """Cuts another drafter's drafts to the size that gives the most tokens for the time.

    The rule: with a[i] the observed rate at which place i of a draft is accepted, a draft of n
    tokens gives 1 + a[1] + ... + a[n] tokens a round. It takes the n for which that is highest for
    the round's measured cost. This is the choice of K in Leviathan et al. (2023), section 3.5, made
    anew in every round. A row whose drafts fail more often than the others' gets a shorter one. It
    preserves the target's distribution.

    Under a coupled verifier no token depends on the draft, so its size may follow from timings and
    from other rows. Under any other verifier, the size is fixed.

    An accelerator rounds by the shape of the pass, which could decide a near-tie. So there the
    target always reads `straight_width` places, and only the number of draft `steps` is chosen: by
    the host, between calls. A tree is always drafted, as it sets the order of attention's sums.
    """

    inner: Drafter
    tally: Tally
    costs: jax.Array | None = None  # As in `AutoState`. Without them, an engine measures them.
    # A wide pass is slower even when it is empty, so a batch drafts about so many tokens in all.
    places: int = struct.field(pytree_node=False, default=2**20)
    steps: int | None = struct.field(pytree_node=False, default=None)  # None: the most.
    sizes_rows: bool = struct.field(pytree_node=False, default=True)  # Of no use on an accelerator.
    often_empty = True
    verifier = verify_gumbel

    @classmethod
    def of(cls, inner: Drafter, costs: jax.Array | None = None, **fields: Any) -> Self:
        """Wraps a drafter, with no acceptance rates observed yet.

        Args:
            inner: The drafter whose drafts are cut.
            costs: A round's time [2, N + 1] by its draft's size, if one row runs and if all do.
                Without them, an engine measures them.
            **fields: `places`, the most drafted tokens in a whole batch, and `sizes_rows`.
        """
        zeros = jax.device_put(np.zeros(inner.size, np.float32))  # `jnp.zeros` would compile.
        return cls(inner, Tally(zeros, zeros), costs, **fields)

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def depth(self) -> int:
        return depth_of(self.inner)

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.inner.hidden_layers

    @property
    def auto_drafter(self) -> Self:
        return self

    def with_steps(self, steps: int) -> Self:
        return self.replace(steps=steps)

    def width(self, batch: int) -> int:
        return min(self.size, max(2, self.places // batch))

    def straight_width(self, batch: int) -> int:
        return min(self.size, places_for_draft(self.places, batch))

    def step_choices(self, batch: int) -> list[int]:
        """Returns the values of `steps` that are worth a compiled program each."""
        width = self.straight_width(batch)
        most = min(width, drafter_traits(self.inner).budgeted_steps)
        return sorted({0, most // 2, most}) if most else [width]

    def best_steps(self, state: AutoState, batch: int) -> jax.Array:
        choices = self.step_choices(batch)
        rates = state.tally.tokens_by_size() / state.costs[1]
        best = jnp.argmax(jnp.stack([rates[steps] for steps in choices]))
        return rows.pick(jnp.array(choices), best)

    def init(self, prompt: Tokens, target: Prefill, room: int) -> AutoState:
        assumed = jnp.tile(1 + ASSUMED_COST * jnp.arange(self.size + 1), (2, 1))
        costs = jnp.asarray(assumed if self.costs is None else self.costs, jnp.float32)
        inner = self.inner.init(prompt, target, room)
        zeros = jnp.zeros(len(prompt.ids))
        by_row = RowTally(zeros, zeros) if self.sizes_rows else None
        return AutoState(inner, self.tally, costs, jnp.int32(-1), by_row, None)

    def is_useless(self, costs: np.ndarray) -> bool:
        """Returns whether no size would pay, even if every place did as well as the first has."""
        offered, accepted = np.asarray(self.tally.offered), np.asarray(self.tally.accepted)
        if not offered[:1].sum() >= ENOUGH_TRIES:
            return False
        tokens = 1 + accepted[0] / offered[0] * np.arange(self.size + 1)
        return bool((tokens * costs[:, :1] <= costs).all())

    def pays_under_load(self, costs: np.ndarray, rows: int, batch: int) -> bool:
        """Returns whether some size would gain enough, with so many rows of a batch running."""
        offered, accepted = np.asarray(self.tally.offered), np.asarray(self.tally.accepted)
        rate = (accepted[:1].sum() + TRUST * FIRST_CHANCE) / (offered[:1].sum() + TRUST)
        cost = costs[0] + (costs[1] - costs[0]) * (rows - 1) / max(1, batch - 1)
        return bool((np.cumsum(rate ** np.arange(len(cost))) * cost[0] > LEAST_GAIN * cost).any())

    def propose(self, state: AutoState, turn: Turn) -> tuple[Draft, AutoState]:
        if turn.straight_line:
            return self._propose_straight(state, turn)
        budget = (
            self._budget(state, turn.running) if turn.coupled else self._fixed_budget(defaults.K)
        )
        timed = state.forced >= 0
        budget = jax.tree.map(
            lambda *of: jnp.where(timed, *of), self._fixed_budget(state.forced), budget
        )
        width = self.width(len(turn.running)) if turn.coupled else self.size
        budget = budget.replace(most=jnp.minimum(budget.most, width))
        most = jnp.broadcast_to(budget.most, turn.running.shape)
        if turn.coupled and state.by_row is not None and len(most) > 1:
            most = jnp.where(timed, most, jnp.minimum(most, self._earned(state, turn.running)))
        if state.unread is not None:
            most = jnp.where(state.unread, 0, most)
        running = turn.running & (most > 0)
        budget = budget.replace(most=(running * most).max())
        # A timed round gets a text with nothing to copy and a draft that fails: the dearest case.
        text = turn.history.tokens
        unrepeated = jnp.where(timed, jnp.arange(text.ids.shape[1]), text.ids)
        history = turn.history.replace(tokens=text.replace(ids=unrepeated))
        draft, inner = self.inner.propose(
            state.inner, turn.replace(history=history, running=running, budget=budget)
        )
        length = running * jnp.where(timed, most, jnp.minimum(draft.length, most))
        tokens = jnp.where(timed, turn.target.vocab_size - 1, draft.tokens)
        draft = _narrowed(draft.replace(tokens=tokens, length=length), width)
        return draft, state.replace(inner=inner)

    def _propose_straight(self, state: AutoState, turn: Turn) -> tuple[Draft, AutoState]:
        batch = len(turn.running)
        width, most = self.size, defaults.K
        if turn.coupled:
            width = self.straight_width(batch)
            most = width if self.steps is None else self.steps
        if not width:
            return Draft(jnp.zeros((batch, 0), jnp.int32), None, jnp.zeros(batch, jnp.int32)), state
        budget = DraftBudget(most, jnp.zeros(self.size))
        draft, inner = self.inner.propose(state.inner, turn.replace(budget=budget))
        length = turn.running * jnp.minimum(draft.length, width if turn.coupled else most)
        return _narrowed(draft.replace(length=length), width), state.replace(inner=inner)

    def update(self, state: AutoState, outcome: Outcome) -> AutoState:
        inner = self.inner.update(state.inner, outcome)
        by_row = state.by_row
        if (hinted := outcome.draft.hinted) is not None:  # Those rows say nothing of `inner`.
            nodes, emitted = (
                one.replace(length=~hinted * one.length) for one in (outcome.nodes, outcome.emitted)
            )
            outcome = outcome.replace(nodes=nodes, emitted=emitted)
        if by_row is not None and len(outcome.path) > 1:
            by_row = by_row.after(outcome, state.tally)
        return state.replace(inner=inner, tally=state.tally.after(outcome), by_row=by_row)

    def remember(self, state: AutoState) -> Self:
        """Returns the drafter for later rows, which starts from this batch's acceptance rates."""
        remember = drafter_traits(self.inner).remember
        inner = self.inner if remember is None else remember(state.inner)
        # A copy, as the state's own arrays are spent by its next round.
        return self.replace(inner=inner, tally=jax.tree.map(jnp.copy, state.tally))

    @property
    def remember_output(self) -> Callable[[Sequence[int], Sequence[int]], Self] | None:
        if (remember := drafter_traits(self.inner).remember_output) is None:
            return None
        return lambda context, output: self.replace(inner=remember(context, output))

    def _rates(self, state: AutoState, running: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a row's tokens a second at each size that may be chosen, and each size's cost."""
        one_row, all_rows = state.costs
        costs = one_row + (all_rows - one_row) * (running.sum() - 1) / max(1, running.size - 1)
        return (state.tally.tokens_by_size() / costs)[: 1 + self.width(running.size)], costs

    def _earned(self, state: AutoState, running: jax.Array) -> jax.Array:
        """Returns the size [B] at which each row's tokens most exceed what their time is worth."""
        assert state.by_row is not None
        rates, costs = self._rates(state, running)
        tokens = state.by_row.shares()[:, None] * (state.tally.tokens_by_size() - 1)
        return jnp.argmax((tokens - rates.max() * costs)[:, : len(rates)], 1).astype(jnp.int32)

    def _budget(self, state: AutoState, running: jax.Array) -> DraftBudget:
        rates, costs = self._rates(state, running)
        # A token pays if its chance is above the tokens that its time would give otherwise.
        price = rates.max() * jnp.diff(costs, append=costs[-1:])[1:]
        return DraftBudget(jnp.argmax(rates).astype(jnp.int32), price / state.tally.chances()[0])

    def _fixed_budget(self, most: jax.Array | int) -> DraftBudget:
        return DraftBudget(jnp.asarray(most, jnp.int32), jnp.zeros(self.size))


def places_for_draft(places: int, batch: int) -> int:
    """Returns each row's share of the `places` that an accelerator reads at once, less its root."""
    return max(0, places // batch - 1)


def _narrowed(draft: Draft, width: int) -> Draft:
    if width == draft.tokens.shape[1]:
        return draft
    tree = draft.tree and Tree.from_parents(
        draft.parents[:, :width], min(width, draft.tree.max_depth)
    )
    tokens, probs, shown = jax.tree.map(
        lambda array: array[:, :width], (draft.tokens, draft.probs, draft.token_probs)
    )
    return draft.replace(tokens=tokens, probs=probs, tree=tree, token_probs=shown)
