"""Predicting with Medusa heads. Chains and trees from them are verified exactly, like any other."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.drafters.borrowed import Borrowed
from specjax.drafters.trimmed import PromptHead
from specjax.models.heads import Medusa


class MedusaState(struct.PyTreeNode):
    prompt_head: PromptHead
    logits: jax.Array  # [B, depth, V], from the state that predicted the root; NaN if none did

    def insert(self, one: Self, row: jax.Array) -> Self:
        return row_state.put(self, one, row)


class MedusaPredictor(struct.PyTreeNode):
    """The heads do not see the draft, so all nodes at one depth get the same logits."""

    heads: Medusa
    borrowed: Borrowed
    depth: int = struct.field(pytree_node=False)  # The heads that are used.

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.heads.config.hidden_layers

    def init(self, prompt: Tokens, target: Prefill, room: int) -> MedusaState:
        prompt_head = self.borrowed.head.for_prompt(self.borrowed.shell, prompt)
        return self._from(prompt_head, target.hidden, target.context.length - 2)

    def extend(
        self,
        state: MedusaState,
        turn: Turn,
        nodes: Tokens,
        offset: jax.Array,
        tree: Tree | None = None,
    ) -> tuple[jax.Array, MedusaState, object]:
        node = jnp.broadcast_to(offset + jnp.arange(nodes.ids.shape[1]), nodes.ids.shape)
        depth = node if tree is None else rows.take(tree.depth, node)
        return rows.take(state.logits, depth), state, turn.cache

    def update(self, state: MedusaState, outcome: Outcome) -> MedusaState:
        last = rows.take(outcome.path, outcome.emitted.length - 1)
        return self._from(state.prompt_head, outcome.output.hidden, last)

    def _from(
        self, prompt_head: PromptHead, hidden: tuple[jax.Array, ...], at: jax.Array
    ) -> MedusaState:
        own = [rows.take(states, at) for states in hidden]
        x = jnp.stack([self.heads(own, head) for head in range(self.depth)], axis=1)
        logits = self.borrowed.head.logits(x, prompt_head)
        return MedusaState(prompt_head, jnp.where(at[:, None, None] < 0, jnp.nan, logits))
