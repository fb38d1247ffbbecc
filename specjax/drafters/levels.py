"""Growing a tree a level at a time, with one pass of the predictor for each."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from specjax.core import Draft, Tokens, Tree, Turn
from specjax.core.sampling import penalise
from specjax.drafters.predictor import Predictor
from specjax.drafters.stepping import repeat

Found = TypeVar("Found")


class Frontier(NamedTuple):
    """The nodes of one level that get children."""

    nodes: Tokens  # [B, W]
    parents: jax.Array  # [B, W], as places in the frontier before


def block_size(depth: int, width: int) -> int:
    """The predictor's pending nodes: the root, and each level's frontier."""
    return 1 + depth * width


def grow(
    predictor: Predictor,
    state: Any,
    turn: Turn,
    depth: int,
    width: int,
    expand: Callable[[Found, jax.Array, jax.Array], tuple[Found, Frontier]],
    found: Found,
) -> tuple[Found, Any, Any]:
    """Calls `expand(found, level, logits)` with the penalised logits [B, W, V] at each frontier.

    Gives what was found, the predictor's state, and the target's cache. On a CPU, it ends once
    every row's frontier is empty.
    """

    def one_level(level: Any, carry: tuple) -> tuple:
        nodes, tokens, parents, found, state, cache = carry
        offset = (level > 0) * (1 + (level - 1) * width)
        tree = Tree.from_parents(parents)
        logits, state, cache = predictor.extend(
            state, turn.replace(cache=cache), nodes, offset, tree
        )
        so_far = Draft(tokens, None, nodes.length, tree)
        logits = penalise(logits, turn.sampling, turn.history, so_far, offset)
        found, frontier = expand(found, level, logits)
        tokens = lax.dynamic_update_slice_in_dim(tokens, frontier.nodes.ids, level * width, 1)
        parents = lax.dynamic_update_slice_in_dim(
            parents, offset + frontier.parents, level * width, 1
        )
        return frontier.nodes, tokens, parents, found, state, cache

    root = jnp.repeat(turn.history.tokens.last[:, None], width, axis=1)
    # The block starts out as a chain, so that the first pass can also catch up along it.
    chain = jnp.tile(jnp.arange(depth * width), (len(root), 1))
    nodes = Tokens(root, turn.running.astype(jnp.int32))
    carry = (nodes, jnp.zeros_like(chain), chain, found, state, turn.cache)
    *_, found, state, cache = repeat(turn, depth, one_level, lambda on: on[0].length.any(), carry)
    return found, state, cache
