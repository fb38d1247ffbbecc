"""Steps, evaluations and checkpoints, until the run is over."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from specjax import cluster
from specjax.engine import Engine
from specjax.errors import InputError
from specjax.models import Partitioning
from specjax.training.folder import Folder, Json, Progress
from specjax.training.lessons import Lessons
from specjax.training.recipe import Recipe
from specjax.training.step import Stepper, Totals, Weights
from specjax.training.students import Student

logger = logging.getLogger(__name__)

PASSES = 3  # Over the prompts, when neither steps nor minutes are given.
QUIET_SECONDS = 60
LEAST_WARM_UP_STEPS = 5


def _scheduled(recipe: Recipe, share: float, step: int) -> float:
    """Compiling may take the minutes that were meant for warming up, so that has steps too."""
    if recipe.minutes and step < LEAST_WARM_UP_STEPS:
        return min(share, recipe.warm_up * step / LEAST_WARM_UP_STEPS)
    return share


@dataclasses.dataclass
class Loop:
    stepper: Stepper
    student: Student
    lessons: Lessons
    folder: Folder
    partitioning: Partitioning
    as_engine: Callable[[Weights], Engine]
    started: float  # By `time.monotonic`.

    def run(self, weights: Weights) -> Weights:
        recipe = self.lessons.recipe
        learnt, pending = self.stepper.begin(weights)
        learnt, progress = self.folder.restore(learnt)
        self._held_out = self.lessons.held_out()
        before = progress.seconds

        def clock() -> float:
            return cluster.on_leader(lambda: before + time.monotonic() - self.started)

        if not progress.metrics:
            figures = self._evaluate(learnt.weights, progress)
            progress.seconds = clock()
            self._record(progress, figures)
        saved = spoken = progress.seconds

        while (share := self._share(progress)) < 1 or not progress.step:
            for index in range(recipe.accumulate):
                lesson = self.lessons.at(
                    progress.step * recipe.accumulate + index,
                    lambda weights=learnt.weights: self.as_engine(weights),  # type: ignore[misc]
                )
                lesson = self.partitioning.place(lesson, "batch")
                pending = self.stepper.add(learnt.weights, self.student, lesson, pending)
            scheduled = np.float32(_scheduled(recipe, share, progress.step))
            learnt, pending, totals, norm = self.stepper.update(learnt, pending, scheduled)
            self._count(progress, *jax.device_get((totals, norm)))
            progress.seconds = clock()

            reached = min(self._share(progress), 1)
            due = reached == 1 or int(reached * recipe.evaluations) > int(
                share * recipe.evaluations
            )
            if due or progress.seconds - saved >= 60 * recipe.save_minutes:
                figures = self._evaluate(learnt.weights, progress)  # So no bad weights are saved.
                if due:
                    self._record(progress, figures)
                    spoken = progress.seconds
                self.folder.save(learnt, progress)
                saved = progress.seconds
            if progress.seconds - spoken >= QUIET_SECONDS:
                logger.info("%s", self._place(progress))
                spoken = progress.seconds

        if progress.metrics[-1]["step"] < progress.step:  # A resumed run was told to end sooner.
            self._record(progress, self._evaluate(learnt.weights, progress))
        self.folder.report(progress.metrics)
        return learnt.weights

    def _share(self, progress: Progress) -> float:
        recipe = self.lessons.recipe
        if recipe.minutes:
            return progress.seconds / (60 * recipe.minutes)
        passes = math.ceil(PASSES * len(self.lessons.syllabus.groups) / recipe.accumulate)
        return progress.step / (recipe.steps or passes)

    def _count(self, progress: Progress, totals: Totals, norm: np.ndarray) -> None:
        progress.step += 1
        self._require_finite(progress, float(totals.loss + norm))
        progress.tokens += int(totals.tokens)
        loss, tokens = progress.recent
        progress.recent = (loss + float(totals.loss), tokens + float(totals.tokens))

    def _evaluate(self, weights: Weights, progress: Progress) -> Json:
        placed = (self.partitioning.place(lesson, "batch") for lesson in self._held_out)
        parts = [
            jax.device_get(self.stepper.evaluate(weights, self.student, one)) for one in placed
        ]
        totals = jax.tree.map(lambda *sums: float(sum(sums)), *parts)
        self._require_finite(progress, totals.loss)
        measure = "accuracy" if self.lessons.teacher is None else "alpha"
        tokens = max(totals.tokens, 1)
        return {"held_out_loss": totals.loss / tokens, measure: totals.overlap / tokens}

    def _record(self, progress: Progress, figures: Json) -> None:
        (loss, tokens), progress.recent = progress.recent, (0.0, 0.0)
        place = {name: getattr(progress, name) for name in ("step", "tokens", "seconds")}
        progress.metrics.append({**place, "loss": loss / tokens if tokens else None, **figures})
        self.folder.report(progress.metrics)
        held_out, measure = figures
        logger.info(
            "%s; held out: loss %.4g, %s %.3f",
            *(self._place(progress), figures[held_out], measure, figures[measure]),
        )

    def _place(self, progress: Progress) -> str:
        share = min(self._share(progress), 1)
        done = f"{progress.tokens} tokens, {progress.seconds:.0f} s"
        return f"Step {progress.step} ({share:.0%}), {done}"

    def _require_finite(self, progress: Progress, value: float) -> None:
        if math.isfinite(value):
            return
        saved = self.folder.saved_step
        kept = "no checkpoint was written yet" if saved is None else f"step {saved} is kept"
        raise InputError(
            f"the loss is not finite at step {progress.step}; {kept} in {self.folder.path}. Run "
            f"again with a learning rate below {self.lessons.recipe.peak_rate:g}"
        )
