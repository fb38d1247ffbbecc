"""A tree that grows where the draft is surest, in the manner of EAGLE-2 (Li et al., 2024)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Draft, Prefill, Tokens, Tree, Turn, rows, verify_gumbel
from specjax.drafters.chances import log_chances
from specjax.drafters.levels import Frontier, block_size, grow
from specjax.drafters.predictor import PredictorDrafter
from specjax.drafters.stepping import set_column


class DynamicTreeDrafter(PredictorDrafter):
    """A node's value is the product of the draft's probabilities down to it.

    At each level the most valuable nodes get children, and in the end the `size` most valuable of
    all are kept, if they reach `confidence`. Tokens are picked by rank, so they are point masses,
    which may be dropped for what they are without any bias.
    """

    size: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    confidence: float = struct.field(pytree_node=False, default=0.0)
    verifier = verify_gumbel  # The draft then knows the noise that the target will draw with.

    @property
    def width(self) -> int:
        return math.ceil(self.size / self.depth)

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        return self.predictor.init(prompt, target, room + block_size(self.depth, self.width))

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        batch, width, fan = len(turn.running), self.width, min(self.size, 2 * self.width)
        floor = math.log(self.confidence) if self.confidence else -math.inf

        # Candidates are numbered from 1, level by level; 0 is the root.
        def expand(found: tuple, level: jax.Array, logits: jax.Array) -> tuple[tuple, Frontier]:
            candidates, frontier_value, frontier_number = found
            chance, token = rows.largest(log_chances(turn, level, logits), fan)
            value = (frontier_value[..., None] + chance).reshape(batch, -1)
            value, token = jnp.where(value > floor, value, -jnp.inf), token.reshape(batch, -1)
            new = (value, token, jnp.repeat(frontier_number, fan, axis=1))
            candidates = jax.tree.map(lambda old, one: set_column(old, level, one), candidates, new)
            best, count = _best(value, width)
            found = (candidates, rows.take(value, best), 1 + level * width * fan + best)
            return found, Frontier(Tokens(rows.take(token, best), count), best // fan)

        zeros = jnp.zeros((batch, self.depth, width * fan), jnp.int32)
        root = jnp.where(turn.running[:, None] & (jnp.arange(width) == 0), 0, -jnp.inf)
        nothing = (zeros - jnp.float32(jnp.inf), zeros, zeros)
        start = (nothing, root.astype(jnp.float32), zeros[:, 0, :width])
        (candidates, _, _), state, cache = grow(
            self.predictor, state, turn, self.depth, width, expand, start
        )
        value, token, parent = (array.reshape(batch, -1) for array in candidates)
        # No child is worth more than its parent, so parents come first.
        kept, length = _best(value, self.size)
        numbers = jnp.pad(kept + 1, ((0, 0), (1, 0)))
        parents = jnp.argmax(rows.take(parent, kept)[..., None] == numbers[:, None], axis=-1)
        tree = Tree.from_parents(jnp.where(rows.first(length, self.size), parents, 0), self.depth)
        return Draft(rows.take(token, kept), None, length, tree, cache), state


def _best(value: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The places of the highest values, the earlier first among equals; and how many are finite."""
    order = jnp.argsort(-value, axis=1, stable=True)[:, :count]
    return order, (rows.take(value, order) > -jnp.inf).sum(-1, dtype=jnp.int32)
