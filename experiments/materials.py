"""The models and prompts of one study, each loaded when a cell first needs it."""

import functools
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from experiments.models import Models
from experiments.plan import NGRAM_ORDERS, model_of, settings_of
from specjax import Engine, InputError
from specjax.checkpoints.tokenizers import load_tokenizer
from specjax.engine.encoding import Row
from specjax.engine.engine import rounds_per_call
from specjax.engine.loading import require_same_tokenizer
from specjax.models import T5Config
from specjax.tasks import Example, Task, load_seqio_task, load_task


class Materials:
    def __init__(self, config: ConfigDict, study: ConfigDict) -> None:
        self.config, self.study = config, study
        # Cheap, and finds a wrong name or too large a count before any cell is run.
        self._task = functools.cache(self._load_task)
        self._measured = max(study.timed, study.scored)
        warm_up = max((draft.warm_up for draft in study.drafts.values()), default=0)
        task = self.task(self._measured + warm_up)
        self.models = Models(config, study, self._training_texts)
        target = self.models.checkpoints[study.target]
        for draft in study.drafts.values():
            for name in (
                None if draft.intersect_tokenizers else model_of(draft),
                draft.warm_up_target,
            ):
                if name and name not in NGRAM_ORDERS:
                    require_same_tokenizer(target, self.models.checkpoints[name])
        named = study.tokenizer and load_tokenizer(
            study.tokenizer, isinstance(target.config, T5Config)
        )
        self.models.tokenizer = task.tokenizer or named or target.open_tokenizer()
        if self.models.tokenizer is None:
            raise InputError(
                f"{study.target} has no tokenizer; name one in the study's `tokenizer`"
            )

    def ngram_examples(self) -> Sequence[Example]:
        return self._task(self.config.ngram_examples, "train").examples

    def task(self, count: int) -> Task:
        return self._task(count, self.study.task.split)

    @property
    def plain(self) -> Engine:
        return self.models.plain

    def engine(self, label: str, k: int) -> Engine:
        """A drafter that remembers first decodes the examples that follow those measured."""
        engine, draft = self.models.engine(label, k), self.study.drafts[label]
        if not draft.warm_up:
            return engine
        if not hasattr(engine.drafter, "remember"):
            raise InputError(f"the draft {label!r} remembers nothing, so warm_up is of no use")
        rows = self.rows(self._measured + draft.warm_up, 0.0)[self._measured :]
        teacher = self.models.model(draft.warm_up_target or self.study.target)
        # A row at a time, so that each starts from all that the ones before it have taught.
        learner = engine.replace(target=teacher, batch_size=1)
        for row in rows:
            learner.begin([row], learner.shape_of(rows)).finish(rounds_per_call([row]))
        return engine.replace(drafter=learner.programs.drafter)

    def rows(self, count: int, temperature: float, samples: int = 1) -> list[Row]:
        task = self.task(count)
        limit = (
            self.study.task.max_source_tokens if task.tokenizer is None else 0
        )  # SeqIO cuts its own.
        requests = task.requests(
            settings_of(self.config, self.study, temperature),
            samples=samples,
            tokenizer=self.plain.tokenizer,
            max_source_tokens=limit or None,
        )
        return self.plain.encode(requests)

    def _load_task(self, count: int | None, split: str) -> Task:
        config, task = self.config, self.study.task
        if task.name.startswith("seqio:"):
            name, limit = task.name.removeprefix("seqio:"), task.max_source_tokens or 512
            return load_seqio_task(
                name, task.module or None, split=split, count=count, max_source_tokens=limit
            )
        return load_task(
            task.name,
            task.style if split == task.split else "plain",
            split=split,
            count=count,
            allow_fewer=split != task.split,
            seed=config.seed,
            data_dir=config.data_dir or None,
            home=task.home or None,
            shots=task.shots,
            metric=task.metric or None,
            run_code=config.run_code,
        )

    def _training_texts(self) -> Iterator[str]:
        """The answers of the training split, never what is measured."""
        return (example.reference or "" for example in self.ngram_examples())
