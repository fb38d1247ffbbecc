"""Chooses the examples of each batch, and whose text to train on, from the seed alone."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from specjax.engine.tokenizing import TokenizedRequest
from specjax.errors import InputError
from specjax.training.recipe import Recipe

MAX_HELD_OUT_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Group:
    """Examples that always share a batch, so that the teacher's outputs for it can be cached."""

    rows: list[TokenizedRequest]
    references: list[list[int]]  # Empty lists where there are none.


class BatchSampler:
    """Splits the examples into the groups `held_out`, and the `groups` to train on."""

    def __init__(
        self,
        rows: Sequence[TokenizedRequest],
        references: Sequence[list[int]],
        recipe: Recipe,
        seed: int,
    ) -> None:
        self._sources, self._seed = recipe.sources, seed
        order = np.random.default_rng(seed).permutation(len(rows)).tolist()
        held = order[: max(1, min(recipe.held_out, int(MAX_HELD_OUT_FRACTION * len(rows))))]
        unseen = {rows[index].model_input for index in held}
        trained = [index for index in order if rows[index].model_input not in unseen]
        if not trained:
            raise InputError("training needs at least two different prompts, as one is held out")

        def groups(indices: list[int]) -> list[Group]:
            # Prompts of similar length share a batch, which then has little padding.
            indices = sorted(indices, key=lambda index: len(rows[index].prompt))
            size = recipe.batch_size
            batches = (indices[at : at + size] for at in range(0, len(indices), size))
            return [Group([rows[i] for i in one], [references[i] for i in one]) for one in batches]

        self.held_out, self.groups = groups(held), groups(trained)

    def batch(self, index: int) -> tuple[Group, str]:
        """Returns the run's batch `index` and the source of its text. Each epoch is reshuffled."""
        epoch, offset = divmod(index, len(self.groups))
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self.groups))
        return self.groups[order[offset]], self._sources[index % len(self._sources)]
