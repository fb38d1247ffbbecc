"""A tree of one shape, whose siblings are drawn without replacement (Sequoia)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from specjax.core import Draft, Prefill, Tokens, Turn, draw, rows
from specjax.core.sampling import standardise
from specjax.drafters.levels import Frontier, block_size, grow
from specjax.drafters.predictor import PredictorDrafter
from specjax.drafters.stepping import set_column
from specjax.drafters.tree_shape import TreeShape


class FixedTreeDrafter(PredictorDrafter):
    """Once q has no mass left, as in a greedy row, further siblings are picked by rank."""

    shape: TreeShape = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return len(self.shape.parents)

    @property
    def depth(self) -> int:
        return self.shape.depth

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        width = max(map(len, self._frontiers))
        return self.predictor.init(prompt, target, room + block_size(self.depth, width))

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        shape, frontiers, batch = self.shape, self._frontiers, len(turn.running)
        width, fan = max(map(len, frontiers)), max(shape.ranks) + 1
        place = {node: (d, i) for d, nodes in enumerate(frontiers) for i, node in enumerate(nodes)}
        # Each node as (its parent's level, its parent's place in that frontier, its rank).
        level, parent, rank = np.array(
            [(*place[p], r) for p, r in zip(shape.parents, shape.ranks, strict=True)]
        ).T
        following = np.array([np.resize(nodes, width) - 1 for nodes in (*frontiers[1:], [1])])
        counts = jnp.array([*map(len, frontiers[1:]), 0])

        def expand(found: tuple, at: jax.Array, logits: jax.Array) -> tuple[tuple, Frontier]:
            q, usable = standardise(logits, turn.sampling)
            children = _children(turn, at, q, logits, fan)
            parents, ranks = (jnp.asarray(array[following])[at] for array in (parent, rank))
            going = jnp.where(at == 0, turn.running & usable[:, 0], found[2])
            nodes = Tokens(children[:, parents, ranks], going * counts[at])
            found = (set_column(found[0], at, children), set_column(found[1], at, q), going)
            return found, Frontier(nodes, jnp.broadcast_to(parents, nodes.ids.shape))

        grid = (batch, self.depth, width)
        nothing = (
            jnp.zeros((*grid, fan), jnp.int32),
            jnp.zeros((*grid, turn.target.vocab_size), jnp.float32),
            turn.running,
        )
        (children, q, going), state, cache = grow(
            self.predictor, state, turn, self.depth, width, expand, nothing
        )
        tokens = children[:, level, parent, rank]
        earlier = jnp.where(np.arange(fan) < rank[:, None], children[:, level, parent], -1)
        probs = jax.vmap(jax.vmap(_drawn_from))(q[:, level, parent], earlier, tokens)
        return Draft(tokens, probs, going * self.size, shape.for_rows(batch), cache), state

    @property
    def _frontiers(self) -> list[list[int]]:
        parents = set(self.shape.parents)
        return [[node for node in level if node in parents] for level in self.shape.levels[:-1]]


def _children(turn: Turn, level: jax.Array, q: jax.Array, logits: jax.Array, fan: int) -> jax.Array:
    """[B, W, fan]: each node's children, in the order drawn."""
    ranked = rows.largest(logits, fan)[1]

    def of_node(key: jax.Array, node: jax.Array, q: jax.Array, ranked: jax.Array) -> jax.Array:
        def one_more(rank: jax.Array, carry: tuple) -> tuple:
            left, children = carry
            own_key = key if turn.coupled else jax.random.fold_in(key, node * fan + rank)
            picked = rows.pick(ranked, jnp.argmin((ranked[:, None] == children).any(-1)))
            child = jnp.where(left.sum() > 0, draw(own_key, left), picked)
            rest = jnp.where(jnp.arange(left.size) == child, 0, left)
            return rest, jnp.where(jnp.arange(fan) == rank, child, children)

        start = (q, jnp.full(fan, -1))
        return lax.fori_loop(0, fan, one_more, start, unroll=turn.straight_line)[1]

    def drawn() -> jax.Array:
        of_row = jax.vmap(of_node, (None, 0, 0, 0))
        nodes = jnp.arange(q.shape[1])
        return jax.vmap(of_row, (0, None, 0, 0))(turn.keys[:, level], nodes, q, ranked)

    return turn.sampling.choose("sampled", drawn, lambda: ranked)


def _drawn_from(q: jax.Array, earlier: jax.Array, token: jax.Array) -> jax.Array:
    """The parent's q without the earlier siblings; or, if the token was picked, a point mass."""
    left = jnp.where((jnp.arange(q.size) == earlier[:, None]).any(0), 0, q)
    return jnp.where(rows.pick(left, token) > 0, left / left.sum(), jax.nn.one_hot(token, q.size))
