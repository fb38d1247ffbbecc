"""Turns the sampler's groups of examples into batches, with the teacher's outputs."""

import dataclasses
import itertools
import math
from collections.abc import Callable

from specjax.drafters.heads.losses import DistillBatch
from specjax.engine import Engine
from specjax.models import Transformer
from specjax.models.speech import speech_config
from specjax.system.progress import progress
from specjax.training.budget import BATCH_SHARE, Budget
from specjax.training.padding import padded, padded_prompts
from specjax.training.recipe import Recipe
from specjax.training.sampler import BatchSampler, Group
from specjax.training.teacher import Teacher, decode_tokens

_SEED_STRIDE = 2**32


@dataclasses.dataclass(frozen=True)
class BatchLoader:
    """Gives any batch of a run by its index, so that a resumed run gets the same ones."""

    sampler: BatchSampler
    teacher: Teacher | None  # None when the target itself is fine-tuned.
    recipe: Recipe
    row_groups: int  # Into how many shards the mesh splits a batch.
    target: Transformer  # It need have no values.
    budget: Budget

    def held_out(self, count: int = 0) -> list[DistillBatch]:
        """Returns `count` evaluation batches, or with 0 as many as the budget has time for.

        They have the target's text, along which α is defined.
        """
        source, budget = "reference" if self.teacher is None else "target", self.budget
        groups, batches = self.sampler.held_out[: count or None], []
        end = budget.now() + BATCH_SHARE * budget.total / 2
        with progress("Decoding the held-out prompts", len(groups)) as advance:
            for group in groups:
                batches.append(self._load(group, source, self.teacher))
                advance(1)
                if not count and budget.now() > end:
                    break
        return batches

    def wants_new_text(self, index: int) -> bool:
        """Returns whether to go on to batch `index`, or else to train on an earlier one again."""
        is_kept = self.teacher and self.teacher.keeps_outputs and "draft" not in self.recipe.sources
        is_new = 0 < index < len(self.sampler.groups) * len(self.recipe.sources)
        return not (is_kept and is_new) or self.budget.allows_new_text()

    def batch(self, index: int, draft: Callable[[], Engine] | None = None) -> DistillBatch:
        """Returns a training batch. For on-policy text, `draft` gives the current draft."""
        group, source = self.sampler.batch(index)
        if source == "draft" and draft is not None:
            group = dataclasses.replace(group, references=self._drafted(group, draft(), index))
        return self._load(group, source, None if self.recipe.method == "finetune" else self.teacher)

    def _drafted(self, group: Group, draft: Engine, index: int) -> list[list[int]]:
        """Decodes with new seeds, and cuts each text at the first token that the target lacks."""
        rows = [row.with_seed(row.seed + _SEED_STRIDE * (index + 1)) for row in group.rows]
        known = self.target.vocab_size.__gt__
        return [list(itertools.takewhile(known, text)) for text in decode_tokens(draft, rows)]

    def _load(self, group: Group, source: str, teacher: Teacher | None) -> DistillBatch:
        size = batch_rows(self.recipe, self.row_groups)
        if teacher and source == "target":
            with self.budget.spending("teacher"):
                return teacher.decode(group.rows, size)
        prompt = padded_prompts(group.rows, size, speech_config(self.target))
        output = padded(group.references, size)
        if teacher is None:
            return DistillBatch.one_hot(prompt, output)
        with self.budget.spending("teacher"):
            return teacher.score(prompt, output, cached=source != "draft")


def batch_rows(recipe: Recipe, row_groups: int) -> int:
    """Returns the batch size, rounded up so that the mesh can split it evenly."""
    return math.ceil(recipe.batch_size / row_groups) * row_groups
