"""Token Recycling (Luo et al., 2024): a table of the target's own best guesses after each token."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Draft, Outcome, Prefill, Tokens, Turn, rows, verify_gumbel
from specjax.drafters.tree_shape import TreeShape

FOLLOWERS = 8


class RecycleDrafter(struct.PyTreeNode):
    """Fills a tree from the table, and then writes the target's ranking at every node back.

    Each row works on its own copy, so rows do not affect one another; `remember` merges them.
    """

    table: jax.Array  # [V, F] int32
    shape: TreeShape = struct.field(pytree_node=False)
    hidden_layers = ()
    verifier = verify_gumbel  # So that a seed gives the same text whatever the table holds.

    @classmethod
    def of(cls, vocab_size: int, shape: TreeShape) -> Self:
        followers = max(FOLLOWERS, max(shape.ranks) + 1)
        return cls(jax.device_put(np.full((vocab_size, followers), -1, np.int32)), shape)

    @property
    def size(self) -> int:
        return len(self.shape.parents)

    @property
    def depth(self) -> int:
        return self.shape.depth

    def init(self, prompt: Tokens, target: Prefill, room: int) -> jax.Array:
        """What follows each token in the prompt goes to the front of that token's entry."""

        def of_row(ids: jax.Array, length: jax.Array) -> jax.Array:
            before, after = ids[:-1], ids[1:, None]
            old = self.table[before]
            place = rows.first_true(old == after)[:, None]
            shifted = jnp.concatenate([after, old[:, :-1]], axis=1)
            entries = jnp.where(jnp.arange(old.shape[1]) <= place, shifted, old)
            priority = jnp.where(rows.first(length - 1, before.size), jnp.arange(before.size), -1)
            return _written(self.table, before, entries, priority)

        return jax.vmap(of_row)(prompt.ids, prompt.length)

    def propose(self, tables: jax.Array, turn: Turn) -> tuple[Draft, jax.Array]:
        nodes = turn.history.tokens.last[:, None]
        batch = jnp.arange(len(nodes))[:, None]
        for level in self.shape.levels[1:]:
            at = np.array(level) - 1
            parents, ranks = np.array(self.shape.parents)[at], np.array(self.shape.ranks)[at]
            followers = tables[batch, nodes[:, parents], ranks]
            # With no entry, any token will do: the target's ranking after it is learnt too.
            stand_ins = (nodes[:, parents] + 1 + ranks) % tables.shape[1]
            nodes = jnp.concatenate([nodes, jnp.where(followers < 0, stand_ins, followers)], axis=1)
        tree = self.shape.for_rows(len(nodes))
        return Draft(nodes[:, 1:], None, turn.running * self.size, tree), tables

    def update(self, tables: jax.Array, outcome: Outcome) -> jax.Array:
        nodes = outcome.nodes
        size = nodes.ids.shape[1]
        # Where a token is at several nodes, the text that was emitted knows best; then the nearest.
        on_path = (outcome.path[..., None] == jnp.arange(size)) & outcome.emitted.mask[..., None]
        priority = jnp.where(on_path.any(1), size + jnp.arange(size), size - 1 - jnp.arange(size))
        ranking = rows.largest(outcome.output.logits, tables.shape[2])[1]
        return jax.vmap(_written)(tables, nodes.ids, ranking, jnp.where(nodes.mask, priority, -1))

    def remember(self, tables: jax.Array) -> Self:
        return self.replace(table=_merged(self.table, tables))


def _written(
    table: jax.Array, tokens: jax.Array, entries: jax.Array, priority: jax.Array
) -> jax.Array:
    """Each token gets its entry of the highest priority, unless that is -1."""
    outranked = ((tokens == tokens[:, None]) & (priority > priority[:, None])).any(-1)
    places = jnp.where(outranked | (priority < 0), len(table), tokens)
    return table.at[places].set(entries, mode="drop")


@jax.jit
def _merged(table: jax.Array, tables: jax.Array) -> jax.Array:
    """Each entry from the first row that changed it."""
    row = jnp.argmax((tables != table).any(-1), axis=0)
    return jnp.take_along_axis(tables, row[None, :, None], axis=0)[0]
