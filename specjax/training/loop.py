"""The training loop, which takes steps, evaluates and saves checkpoints."""

import dataclasses
import logging
import math
from collections.abc import Callable

import jax
import numpy as np

from specjax.drafters.heads import LossTotals
from specjax.engine import Engine
from specjax.errors import InputError
from specjax.models import Partitioning
from specjax.system.progress import progress as showing
from specjax.training.folder import Folder, Json, Progress
from specjax.training.loader import BatchLoader
from specjax.training.recipe import Recipe
from specjax.training.step import GradientSums, TrainState, TrainStep, Weights
from specjax.training.students import Student

logger = logging.getLogger(__name__)

EPOCHS = 3  # The length of a run when neither steps nor minutes are given.
MIN_WARM_UP_STEPS = 5


def _schedule_position(recipe: Recipe, fraction: float, step: int) -> float:
    """Keeps the first steps in the warm-up, even if compiling has used up the minutes for it."""
    if recipe.minutes and step < MIN_WARM_UP_STEPS:
        return min(fraction, recipe.warm_up * step / MIN_WARM_UP_STEPS)
    return fraction


@dataclasses.dataclass
class Loop:
    """One run, from its last checkpoint or from the start."""

    train_step: TrainStep
    student: Student
    loader: BatchLoader
    folder: Folder
    partitioning: Partitioning
    as_engine: Callable[[Weights], Engine]

    def run(self, weights: Weights) -> Weights:
        """Takes the initial weights, which it donates, and returns the trained ones."""
        recipe, budget = self.loader.recipe, self.loader.budget
        state, sums = self.train_step.init(weights)
        state, progress = self.folder.restore(state)
        budget.earlier = progress.seconds
        # A resumed run evaluates on the batches that it began with.
        count = progress.held_out or len(self.loader.sampler.held_out) * bool(progress.metrics)
        self._held_out = self.loader.held_out(count)
        progress.held_out = len(self._held_out)
        if not progress.metrics:
            with showing("Evaluating"):
                scores = self._evaluate(state.weights, progress)
            progress.seconds = budget.now()
            self._record(progress, scores)

        saved, fraction = progress.seconds, self._fraction_done(progress)
        with showing("Training", 1 - fraction) as advance:
            while fraction < 1 or not progress.step:
                state, sums = self._step(state, sums, progress, fraction)
                progress.seconds = budget.now()
                before, fraction = fraction, max(fraction, self._fraction_done(progress))
                advance(fraction - before)
                due = int(fraction * recipe.evaluations) > int(before * recipe.evaluations)
                due = fraction == 1 or (due and budget.allows_evaluation())
                if due or progress.seconds - saved >= 60 * recipe.save_minutes:
                    # Evaluating first ensures that weights which have diverged are never saved.
                    scores = self._evaluate(state.weights, progress)
                    with budget.spending("checkpoint"):
                        if due:
                            self._record(progress, scores)
                        self.folder.save(state, progress)
                    saved = progress.seconds

        if progress.metrics[-1]["step"] < progress.step:  # A resumed run was told to end sooner.
            self._record(progress, self._evaluate(state.weights, progress))
        self.folder.report(progress.metrics)
        return state.weights

    def _step(
        self, state: TrainState, sums: GradientSums, progress: Progress, fraction: float
    ) -> tuple[TrainState, GradientSums]:
        recipe, weights = self.loader.recipe, state.weights
        with self.loader.budget.spending("step"):
            for turn in progress.step * recipe.accumulate + np.arange(recipe.accumulate):
                if not self.loader.wants_new_text(index := int(turn) - progress.repeats):
                    index, progress.repeats = progress.repeats % index, progress.repeats + 1
                batch = self.loader.batch(index, lambda: self.as_engine(weights))
                rows = len(batch.output.length)
                seeds = (turn * rows + np.arange(rows)).astype(np.uint32)
                batch = self.partitioning.place(batch.replace(seeds=seeds), "batch")
                sums = self.train_step.accumulate(weights, self.student, batch, sums)
            position = np.float32(_schedule_position(recipe, fraction, progress.step))
            state, sums, totals, norm = self.train_step.update(state, sums, position)
            self._count(progress, *jax.device_get((totals, norm)))
        return state, sums

    def _fraction_done(self, progress: Progress) -> float:
        """Under `minutes`, the schedule spans the time between the first step and the last."""
        recipe = self.loader.recipe
        if recipe.minutes:
            first = progress.metrics[0]["seconds"]
            span = self.loader.budget.last_step_by() - first
            return min(1.0, (progress.seconds - first) / span) if span > 0 else 1.0
        default = math.ceil(EPOCHS * len(self.loader.sampler.groups) / recipe.accumulate)
        return min(1.0, progress.step / (recipe.steps or default))

    def _count(self, progress: Progress, totals: LossTotals, norm: np.ndarray) -> None:
        progress.step += 1
        self._require_finite(progress, float(totals.loss + norm))
        progress.tokens += int(totals.tokens)
        loss, tokens = progress.recent
        progress.recent = (loss + float(totals.loss), tokens + float(totals.tokens))

    def _evaluate(self, weights: Weights, progress: Progress) -> Json:
        placed = (self.partitioning.place(batch, "batch") for batch in self._held_out)
        with self.loader.budget.spending("evaluation"):
            parts = jax.device_get(
                [self.train_step.evaluate(weights, self.student, one) for one in placed]
            )
        totals = jax.tree.map(lambda *values: float(sum(values)), *parts)
        self._require_finite(progress, totals.loss)
        measure = "accuracy" if self.loader.teacher is None else "alpha"
        tokens = max(totals.tokens, 1)
        return {"held_out_loss": totals.loss / tokens, measure: totals.overlap / tokens}

    def _record(self, progress: Progress, scores: Json) -> None:
        (loss, tokens), progress.recent = progress.recent, (0.0, 0.0)
        row = {"step": progress.step, "tokens": progress.tokens, "seconds": progress.seconds}
        progress.metrics.append({**row, "loss": loss / tokens if tokens else None, **scores})
        self.folder.report(progress.metrics)
        held_out, measure = scores
        logger.info(
            "%s; held out: loss %.4g, %s %.3f",
            *(self._describe(progress), scores[held_out], measure, scores[measure]),
        )

    def _describe(self, progress: Progress) -> str:
        fraction = self._fraction_done(progress)
        done = f"{progress.tokens} tokens, {progress.seconds:.0f} s"
        return f"Step {progress.step} ({fraction:.0%}), {done}"

    def _require_finite(self, progress: Progress, value: float) -> None:
        if math.isfinite(value):
            return
        saved = self.folder.saved_step
        kept = "no checkpoint was written yet" if saved is None else f"step {saved} is kept"
        raise InputError(
            f"the loss is not finite at step {progress.step}; {kept} in {self.folder.path}. Run "
            f"again with a learning rate below {self.loader.recipe.peak_rate:g}"
        )
