"""The models and prompts of one study, each loaded when a cell first needs it."""

import functools
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from experiments.models import Models
from experiments.plan import settings_of
from specjax import Engine, InputError
from specjax.checkpoints.tokenizers import load_tokenizer
from specjax.engine.encoding import Row
from specjax.engine.loading import require_same_tokenizer
from specjax.models import T5Config
from specjax.tasks import Example, Task, load_seqio_task, load_task


class Materials:
    def __init__(self, config: ConfigDict, study: ConfigDict) -> None:
        self.config, self.study = config, study
        # Cheap, and finds a wrong name or too large a count before any cell is run.
        self._task = functools.cache(self._load_task)
        task = self.task(max(study.timed, study.scored))
        self.models = Models(config, study, self._ngram_texts)
        target = self.models.checkpoints[study.target]
        for checkpoint in self.models.checkpoints.values():
            require_same_tokenizer(target, checkpoint)
        named = study.tokenizer and load_tokenizer(
            study.tokenizer, isinstance(target.config, T5Config)
        )
        self._tokenizer = task.tokenizer or named or target.open_tokenizer()
        if self._tokenizer is None:
            raise InputError(
                f"{study.target} has no tokenizer; name one in the study's `tokenizer`"
            )

    def ngram_examples(self) -> Sequence[Example]:
        return self._task(self.config.ngram_examples, "train").examples

    def task(self, count: int) -> Task:
        return self._task(count, self.study.task.split)

    @functools.cached_property
    def plain(self) -> Engine:
        return self.models.plain.replace(tokenizer=self._tokenizer)

    def engine(self, draft: str, k: int) -> Engine:
        return self.plain.replace(drafter=self.models.drafter(draft, k))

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

    def _ngram_texts(self) -> Iterator[list[int]]:
        """The answers of the training split, never what is measured."""
        assert self._tokenizer is not None
        return (self._tokenizer.encode(one.reference or "") for one in self.ngram_examples())
