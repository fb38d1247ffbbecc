"""A draft tree whose shape follows the draft's confidence, in the manner of EAGLE-2."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Draft, Prefill, Tokens, Tree, Turn, rows, verify_gumbel
from specjax.core.sampling import soft_distribution
from specjax.drafters.acceptance import acceptance_log_probs
from specjax.drafters.levels import Frontier, block_size, grow
from specjax.drafters.predictor import PredictorDrafter
from specjax.drafters.stepping import set_column


class DynamicTreeDrafter(PredictorDrafter):
    """Drafts a tree of the most probable continuations, with a new shape in each round.

    A node's value is the product of the estimated acceptance probabilities on the path to it. At
    each level, the `width` nodes of highest value are expanded. At the end, the `size` nodes of
    highest value in the whole tree are kept. Tokens are picked by rank, so their q is one-hot, and
    pruning them preserves the target's distribution.

    This follows the expansion and reranking of EAGLE-2 (Li et al., 2024, arXiv 2406.16858). Unlike
    the paper, it works with any predictor, and it values nodes by `acceptance_log_probs`, which
    sharpens the draft's probabilities and takes a coupled verifier's noise into account.

    Attributes:
        predictor: The source of the draft's logits.
        size: The maximum number of tokens in a draft, N.
        depth: The maximum depth, K. Each level takes one pass of the predictor.
        confidence: Nodes whose value does not exceed this are pruned.
    """

    size: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    confidence: float = struct.field(pytree_node=False, default=0.0)
    verifier = verify_gumbel  # The draft then knows the noise that the target will draw with.

    @property
    def width(self) -> int:
        """The number of nodes that are expanded at each level."""
        return math.ceil(self.size / self.depth)

    @property
    def floor(self) -> float:
        """The logarithm of `confidence`."""
        return math.log(self.confidence) if self.confidence else -math.inf

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        """Returns the predictor's state, with extra room for the nodes that a draft expands."""
        return self.predictor.init(prompt, target, room + block_size(self.depth, self.width))

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        """Returns a tree with `tokens` [B, size] and no `probs`, and the predictor's state."""
        batch, width, fan_out = len(turn.running), self.width, min(self.size, 2 * self.width)

        # Candidates are numbered from 1, level by level; 0 is the root.
        def expand(found: tuple, level: jax.Array, logits: jax.Array) -> tuple[tuple, Frontier]:
            candidates, frontier_value, frontier_number = found
            log_prob, token = rows.largest(acceptance_log_probs(turn, level, logits), fan_out)
            q = jnp.zeros(token.shape)
            if turn.sampling.details:
                q = jax.vmap(rows.take)(soft_distribution(logits, turn.sampling), token)
            value = (frontier_value[..., None] + log_prob).reshape(batch, -1)
            value, token = jnp.where(value > self.floor, value, -jnp.inf), token.reshape(batch, -1)
            new = (value, token, jnp.repeat(frontier_number, fan_out, axis=1), q.reshape(batch, -1))
            candidates = jax.tree.map(lambda old, one: set_column(old, level, one), candidates, new)
            best, count = _best(value, width)
            found = (candidates, rows.take(value, best), 1 + level * width * fan_out + best)
            return found, Frontier(Tokens(rows.take(token, best), count), best // fan_out)

        zeros = jnp.zeros((batch, self.depth, width * fan_out), jnp.int32)
        root = jnp.where(turn.running[:, None] & (jnp.arange(width) == 0), 0, -jnp.inf)
        no_candidates = (zeros - jnp.float32(jnp.inf), zeros, zeros, zeros.astype(jnp.float32))
        start = (no_candidates, root.astype(jnp.float32), zeros[:, 0, :width])
        (candidates, _, _), state, cache = grow(
            self.predictor, state, turn, self.depth, width, expand, start
        )
        return self.pruned(turn, cache, *(one.reshape(batch, -1) for one in candidates)), state

    def pruned(
        self,
        turn: Turn,
        cache: Any,
        value: jax.Array,
        token: jax.Array,
        parent: jax.Array,
        q: jax.Array,
    ) -> Draft:
        """Keeps the best candidates. Each array is [B, M], and `parent` counts them from 1."""
        # No child has a higher value than its parent, so a stable sort puts parents first.
        kept, length = _best(value, self.size)
        numbers = jnp.pad(kept + 1, ((0, 0), (1, 0)))
        parents = jnp.argmax(rows.take(parent, kept)[..., None] == numbers[:, None], axis=-1)
        tree = Tree.from_parents(jnp.where(rows.first(length, self.size), parents, 0), self.depth)
        shown = rows.take(q, kept) if turn.sampling.details else None
        return Draft(rows.take(token, kept), None, length, tree, cache, shown)


def _best(value: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the indices of the top values, earliest first in a tie, and how many are finite."""
    order = jnp.argsort(-value, axis=1, stable=True)[:, :count]
    return order, (rows.take(value, order) > -jnp.inf).sum(-1, dtype=jnp.int32)
