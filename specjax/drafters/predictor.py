"""The interface between a source of draft logits and the drafters that build chains and trees."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.core.traits import traits_of


class Predictor(Protocol):
    """Gives logits at the nodes of a growing draft.

    A predictor may be a draft model, trained heads, or the target with layers skipped. Any
    predictor works with any of the chain and tree drafters. It must be a pytree, so that its
    weights enter `jax.jit` as arguments. Its state is a pytree that only it looks inside.
    """

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        """The layers of the target whose hidden states this predictor reads."""

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        """Builds the state for a batch of prompts.

        Args:
            prompt: [B, T], the prompts in the target's token ids.
            target: The result of the target's prefill, with the requested hidden states.
            room: The number of token slots that each row needs beyond its prompt.

        Returns:
            The predictor's state.
        """

    def extend(
        self, state: Any, turn: Turn, nodes: Tokens, offset: jax.Array, tree: Tree | None = None
    ) -> tuple[jax.Array, Any, Any]:
        """Predicts the token that follows each of the draft's newest nodes.

        Args:
            state: The predictor's state.
            turn: The round's inputs.
            nodes: [B, n], the tokens of the new nodes. A row that is not drafting has length 0.
            offset: The index of the first new node. Offset 0 begins a draft, with the root alone.
            tree: The shape of all the draft's nodes, or None for a chain.

        Returns:
            The logits [B, n, V], the new state, and the target's KV cache, which is `turn.cache`
            unless the predictor wrote to it. NaN logits mean that it cannot predict at that node.
        """

    def update(self, state: Any, outcome: Outcome) -> Any:
        """Returns the state for the next round, given the outcome of this one."""


class StateWithCache(struct.PyTreeNode):
    """A base for a predictor's state with a field `cache`. Its other arrays have rows first."""

    def insert(self, one: Self, row: jax.Array) -> Self:
        """Returns the state with `one`, a batch of one row, in place of the given row."""
        rest = row_state.put(self.replace(cache=None), one.replace(cache=None), row)
        return rest.replace(cache=row_state.insert(vars(self)["cache"], vars(one)["cache"], row))


@dataclasses.dataclass(frozen=True)
class PredictorTraits:
    """The optional members of a `Predictor`.

    Attributes:
        ignores_path: Its logits depend only on a node's depth. So one call of `extend`, on a chain
            of placeholders, gives those of a whole tree.
        acceptance: Given its state after `extend`, returns its own estimate [B] of the chance that
            the token after the first of those nodes is accepted.
    """

    ignores_path: bool = False
    acceptance: Callable[[Any], jax.Array] | None = None


def predictor_traits(predictor: Predictor) -> PredictorTraits:
    """Returns the predictor's optional members, with defaults for those that it lacks."""
    return traits_of(predictor, PredictorTraits())


def depths_of(nodes: Tokens, offset: jax.Array, tree: Tree | None) -> jax.Array:
    """Returns the depths [B, n] of the nodes that `extend` is given."""
    node = jnp.broadcast_to(offset + jnp.arange(nodes.ids.shape[1]), nodes.ids.shape)
    return node if tree is None else rows.take(tree.depth, node)


class PredictorDrafter(struct.PyTreeNode):
    """The base of the drafters that use a `Predictor`, whose state serves as their own.

    A subclass adds `size` and `propose`.
    """

    predictor: Predictor

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.predictor.hidden_layers

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        return self.predictor.init(prompt, target, room)

    def update(self, state: Any, outcome: Outcome) -> Any:
        return self.predictor.update(state, outcome)
