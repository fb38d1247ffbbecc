"""The models and prompts of one study, each loaded when a cell first needs it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

import specjax
from experiments.plan import NGRAM_ORDERS, settings_of
from specjax import Engine, InputError, ModelDrafter
from specjax.checkpoints import load_models, open_checkpoint
from specjax.core.lossy import Simulated
from specjax.drafters import fit_ngram
from specjax.engine.encoding import Row
from specjax.engine.loading import require_same_tokenizer
from specjax.tasks import Example, Task, load_seqio_task, load_task


class Materials:
    def __init__(self, config: ConfigDict, study: ConfigDict) -> None:
        self.config, self.study = config, study
        self._drafts: dict[str, Any] = {}
        # Cheap, and finds a wrong name or too large a count before any cell is run.
        self._task = functools.cache(self._load_task)
        self._task(max(study.timed, study.scored), study.task.split)
        names = {study.target, *(draft.model for draft in study.drafts.values())} - set(
            NGRAM_ORDERS
        )
        self.checkpoints = {name: open_checkpoint(name) for name in sorted(names)}
        for checkpoint in self.checkpoints.values():
            require_same_tokenizer(self.checkpoints[study.target], checkpoint)

    def ngram_examples(self) -> Sequence[Example]:
        return self._task(self.config.ngram_examples, "train").examples

    def task(self, count: int) -> Task:
        return self._task(count, self.study.task.split)

    @functools.cached_property
    def plain(self) -> Engine:
        config, study = self.config, self.study
        engine = specjax.load(
            study.target,
            verifier=Simulated(study.simulated_alpha) if study.simulated_alpha else config.verifier,
            dtype=config.dtype,
            kernel=config.kernel,
            batch_size=config.scoring_batch_size,
        )
        return engine.replace(
            tokenizer=self.task(max(study.timed, study.scored)).tokenizer or engine.tokenizer
        )

    def drafter(self, label: str, k: int) -> ModelDrafter:
        return ModelDrafter(self._draft(label), k, self.plain.target.vocab_size)

    def engine(self, draft: str, k: int) -> Engine:
        return self.plain.replace(drafter=self.drafter(draft, k))

    def parameters(self, draft: str) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self._draft(draft)))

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

    def _draft(self, label: str) -> Any:
        if label not in self._drafts:
            draft = self.study.drafts[label]
            model: Any = self.plain.target
            if draft.model in NGRAM_ORDERS:
                model = self._count_ngrams(NGRAM_ORDERS[draft.model])
            elif draft.model != self.study.target:
                checkpoint = self.checkpoints[draft.model]
                (model,) = load_models([checkpoint], self.config.dtype, self.config.kernel)
            self._drafts[label] = model.first_layers(draft.layers) if draft.layers else model
        return self._drafts[label]

    def _count_ngrams(self, order: int) -> Any:
        """From the answers of the training split, never from what is measured."""
        target: Any = self.plain.target
        if self.plain.tokenizer is None:
            raise InputError("an n-gram draft needs a tokenizer")
        examples = self.ngram_examples()
        texts = (self.plain.tokenizer.encode(example.reference or "") for example in examples)
        start = target.config.start_token if target.is_encoder_decoder else None
        return fit_ngram(texts, target.vocab_size, order, start)
