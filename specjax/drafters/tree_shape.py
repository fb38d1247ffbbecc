"""Fixed trees, and Sequoia's programme (Chen et al., 2024) for the best of them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from specjax.core import Tree
from specjax.errors import InputError

_Children = tuple["_Children", ...]  # Each child's own children, by rank.


@dataclasses.dataclass(frozen=True)
class TreeShape:
    """The parent of each node from 1 on, level by level, with siblings side by side."""

    parents: tuple[int, ...]

    def __post_init__(self) -> None:
        ordered = list(self.parents) == sorted(self.parents)
        if not (self.parents and ordered and all(0 <= p <= i for i, p in enumerate(self.parents))):
            raise InputError(
                f"a tree's parents must rise, each before its child; not {self.parents}"
            )

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each node's place among its siblings."""
        return tuple(at - self.parents.index(parent) for at, parent in enumerate(self.parents))

    @functools.cached_property
    def levels(self) -> tuple[tuple[int, ...], ...]:
        """The nodes at each depth, from the root's on."""
        levels: list[tuple[int, ...]] = [(0,)]
        while below := [i for i, parent in enumerate(self.parents, 1) if parent in levels[-1]]:
            levels.append(tuple(below))
        return tuple(levels)

    @property
    def depth(self) -> int:
        return len(self.levels) - 1

    def expected_tokens(self, rates: Sequence[float]) -> float:
        """In a round, if the child of rank b is the accepted one with the chance `rates[b]`."""
        reached = [1.0]
        for parent, rank in zip(self.parents, self.ranks, strict=True):
            reached.append(reached[parent] * rates[rank])
        return sum(reached)

    def for_rows(self, batch: int) -> Tree:
        return Tree.from_parents(jnp.tile(jnp.array(self.parents), (batch, 1)), self.depth)


def best_tree(rates: Sequence[float], size: int, depth: int) -> TreeShape:
    """The most `expected_tokens` from at most `size` nodes below the root, and `depth` levels."""
    if not (all(rate >= 0 for rate in rates) and 0 < math.fsum(rates) <= 1 + 1e-6):
        raise InputError(f"a tree's rates must be chances that add up to at most 1, not {rates}")

    @functools.cache
    def best(nodes: int, levels: int, rank: int) -> tuple[float, _Children]:
        """The children from `rank` on: the first gets some nodes, and the others the rest."""
        if not (nodes and levels) or not any(rates[rank:]):
            return 0.0, ()
        choices = []
        for own in range(1, nodes + 1):
            below, children = best(own - 1, levels - 1, 0)
            beside, siblings = best(nodes - own, levels, rank + 1)
            choices.append((rates[rank] * (1 + below) + beside, (children, *siblings)))
        return max(choices, key=lambda choice: choice[0])

    nodes, parents = [best(size, depth, 0)[1]], []
    for index, children in enumerate(nodes):  # It grows as it is read, a level at a time.
        nodes += children
        parents += [index] * len(children)
    return TreeShape(tuple(parents))
