"""From a config's `task` to its examples, requests and scores."""

import concurrent.futures
import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from specjax import cluster
from specjax.checkpoints import Tokenizer
from specjax.engine import Request, Settings
from specjax.experiments import built_in
from specjax.system.versioned import Json
from specjax.tasks import Limits, Task, load_seqio_task, load_task
from specjax.tasks.sandbox import open_sandbox

SEQIO_SOURCE_TOKENS = 512
_REPORT_SECONDS = 1.0


def load_configured_task(
    config: ConfigDict, task: ConfigDict, count: int | None, split: str
) -> Task:
    """Loads `count` examples of a split of a config's task.

    From a split other than the task's own, the examples have the plain style and may be fewer.
    """
    if task.name.startswith("seqio:"):
        name, limit = (
            task.name.removeprefix("seqio:"),
            task.max_source_tokens or SEQIO_SOURCE_TOKENS,
        )
        return load_seqio_task(
            name, task.module or None, split=split, count=count, max_source_tokens=limit
        )
    unconfined = config.get("allow_unconfined_code", False)
    if config.run_code and task.name == "humaneval" and cluster.size() > 1:
        # Only the leader runs code, but every host must stop if it cannot.
        cluster.on_leader(lambda: bool(open_sandbox(Limits(), unconfined)))
    return load_task(
        built_in.located(task.name),
        task.style if split == task.split else "plain",
        split=split,
        count=count,
        allow_fewer=split != task.split,
        seed=config.seed,
        data_dir=config.data_dir or None,
        home=task.home or None,
        shots=task.shots,
        metric=task.metric or None,
        run_code=config.run_code and cluster.is_leader(),
        allow_unconfined_code=unconfined,
    )


def scores_of(task: Task, texts: Sequence[str]) -> Json:
    """Scores the answers on the leader alone. Every host must call this, and gets the scores."""

    def score() -> Json:
        return {name: dataclasses.asdict(one) for name, one in task.score(texts).items()}

    if cluster.size() == 1:
        return score()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    scoring = pool.submit(score if cluster.is_leader() else dict)
    pool.shutdown(wait=False)
    # A collective that waited for the whole scoring would time out, so the hosts meet often.
    while cluster.on_leader(lambda: not concurrent.futures.wait([scoring], _REPORT_SECONDS).done):
        pass
    return cluster.on_leader(scoring.result)


def requests_of(
    task: Task,
    fields: ConfigDict,
    settings: Settings,
    tokenizer: Tokenizer | None,
    samples: int = 1,
) -> list[Request]:
    """Returns `samples` requests for each example, with sources cut to the config's limit."""
    limit = fields.max_source_tokens if task.tokenizer is None else 0  # SeqIO truncates its own.
    return task.requests(
        settings, samples=samples, tokenizer=tokenizer, max_source_tokens=limit or None
    )


def count_cut(task: Task, fields: ConfigDict, tokenizer: Tokenizer | None) -> dict[str, int]:
    """Returns how many sources are `cut` to the `limit`, `of` all the task's."""
    limit, sources = fields.max_source_tokens, [example.source for example in task.examples]
    if task.tokenizer is not None:  # SeqIO has cut them already, so any that is full counts.
        limit = limit or SEQIO_SOURCE_TOKENS
        cut = sum(len(source) >= limit for source in sources if isinstance(source, Sequence))
    else:
        cut = (
            sum(len(tokenizer.encode(str(one))) > limit for one in sources)
            if limit and tokenizer
            else 0
        )
    return {"cut": cut, "of": len(sources), "limit": limit}
