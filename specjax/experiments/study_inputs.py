"""The models and prompts of one study, each loaded when a cell first needs it."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from ml_collections import ConfigDict

from specjax.core.traits import learns
from specjax.engine import Engine
from specjax.engine.tokenizing import TokenizedRequest, require_single_windows
from specjax.errors import InputError
from specjax.experiments.config_fields import settings_of
from specjax.experiments.study_models import StudyModels
from specjax.experiments.tasks import count_cut, load_configured_task, requests_of
from specjax.experiments.trainings import Open
from specjax.tasks import Example, Task


class StudyInputs:
    """A study's engines and requests. Making one checks them all, and reads no weights."""

    def __init__(
        self,
        config: ConfigDict,
        study: ConfigDict,
        opened: Open,
        tasks: Mapping[str, Task] | None = None,
    ) -> None:
        self.config, self.study = config, study
        # Loading the task finds a wrong name, too large a count or a bad row before any cell runs.
        given = (tasks or {}).get(study.task.name)
        load = functools.partial(load_configured_task, config, study.task)
        self._task = functools.cache(lambda count, split: given or load(count, split))
        self._tokenized: dict[tuple, list[TokenizedRequest]] = {}
        self.measured = max(study.timed, study.scored)
        warm_up = max((draft.warm_up for draft in study.drafts.values()), default=0)
        task = self.task(self.measured + warm_up)
        for example in task.examples:  # The tables name each result by the study's temperature.
            if (own := example.settings.get("temperature")) is not None and {own} != {
                *study.temperatures
            }:
                raise InputError(
                    f"the example {example.id!r} has a temperature of its own, and a study decodes "
                    "all examples at each of its `temperatures`; remove it"
                )
        self.models = StudyModels(config, study, self.training_texts, opened)
        loader = self.models.loader
        loader.tokenizer = task.tokenizer or loader.tokenizer
        if loader.tokenizer is None:
            raise InputError(
                f"{study.target} has no tokenizer; name one in the study's `tokenizer`"
            )
        self.tokenized(self.measured + warm_up, 0.0)
        require_single_windows(self.tokenized(study.timed, 0.0) if study.timed else ())

    def ngram_examples(self) -> Sequence[Example]:
        """Returns the examples of the training split in which n-grams are counted."""
        return self._task(self.config.ngram_examples, "train").examples

    def task(self, count: int) -> Task:
        """Returns the study's task, with `count` examples."""
        return self._task(count, self.study.task.split)

    @property
    def plain(self) -> Engine:
        """The engine for plain decoding."""
        return self.models.plain

    def engine(self, label: str, k: int) -> Engine:
        """Returns an engine for a draft. With `warm_up`, it has first decoded other examples."""
        engine, draft = self.models.engine(label, k), self.study.drafts[label]
        if not draft.warm_up:
            return engine
        if not learns(engine.drafter):
            raise InputError(f"the draft {label!r} remembers nothing, so warm_up is of no use")
        rows = self.tokenized(self.measured + draft.warm_up, 0.0)[self.measured :]
        teacher = self.models.model(draft.warm_up_target or self.study.target)
        # One request at a time, so that each starts from all that the earlier ones have taught.
        learner = engine.replace(target=teacher, batch_size=1)
        for row in rows:
            learner.begin([row], learner.shape_of(rows)).finish()
        return engine.replace(drafter=learner.runner.drafter)

    def tokenized(self, count: int, temperature: float, samples: int = 1) -> list[TokenizedRequest]:
        """Returns `samples` tokenized requests for each of `count` examples."""
        if (key := (count, temperature, samples)) not in self._tokenized:
            settings, loader = settings_of(self.config, self.study, temperature), self.models.loader
            requests = requests_of(
                self.task(count), self.study.task, settings, loader.tokenizer, samples
            )
            self._tokenized[key] = loader.engine_without_weights().encode(requests)
        return self._tokenized[key]

    def warm_up_examples(self, label: str) -> Sequence[Example]:
        """Returns the examples that a draft decodes before it is measured on others."""
        count = self.measured + self.study.drafts[label].warm_up
        return self.task(count).examples[self.measured :]

    def sources_cut(self) -> dict[str, int]:
        """Counts the measured examples whose sources are cut short."""
        return count_cut(self.task(self.measured), self.study.task, self.models.loader.tokenizer)

    def training_texts(self) -> Iterator[str]:
        """Yields the answers of the training split, which is never the one measured."""
        return (example.reference or "" for example in self.ngram_examples())
