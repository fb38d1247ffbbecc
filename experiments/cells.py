"""Measures one cell. Its `figures` go into the summary; its `outputs` hold text, and do not."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from experiments.materials import Materials
from experiments.plan import NGRAM_ORDERS, Cell, ks_of
from experiments.workdir import Json
from specjax import Completion, Engine, InputError
from specjax.engine.encoding import Row
from specjax.intervals import bootstrap
from specjax.measure.comparison import Run, compare
from specjax.measure.replay import replay

Progress = Callable[[float], object]  # Called with each further share of the cell that is done.


def measure(
    cell: Cell, materials: Materials, earlier: Callable[[Cell], Json], progress: Progress
) -> Json:
    if cell.kind == "timing":
        figures, outputs = _time(cell, materials, progress)
    else:
        study = materials.study
        rows = materials.rows(study.scored, cell.temperature, study.samples)
        if cell.kind == "plain":
            scores, outputs = _score(materials, materials.plain, rows, progress)
            figures = [{"examples": study.scored, "samples": study.samples, "scores": scores}]
        else:
            plain = earlier(Cell("plain", cell.study, cell.temperature))["outputs"]
            figures, outputs = _judge_draft(cell, materials, rows, plain, progress)
    about = {"study": cell.study, "temperature": cell.temperature}
    if cell.draft:
        about |= {"draft": cell.draft, "draft_parameters": materials.parameters(cell.draft)}
        if materials.study.drafts[cell.draft].model in NGRAM_ORDERS:
            about["ngram_examples"] = len(materials.ngram_examples())
    return {"figures": [about | row for row in figures], "outputs": outputs}


def _output(completion: Completion) -> Json:
    fields = {name: getattr(completion, name) for name in ("id", "text", "tokens", "finish_reason")}
    return fields | {"accepted_by_round": [one.accepted for one in completion.by_round]}


def _time(cell: Cell, materials: Materials, progress: Progress) -> tuple[list[Json], list[Json]]:
    study = materials.study
    rows = materials.rows(study.timed, cell.temperature)
    rows = rows[: len(rows) - len(rows) % cell.batch_size]  # A part batch would be another size.
    ks = ks_of(study.drafts[cell.draft], cell.temperature)
    engines = [materials.engine(cell.draft, k).replace(batch_size=cell.batch_size) for k in ks]
    plain, results = compare(engines, rows, progress=lambda: progress(cell.batch_size / len(rows)))
    figures, outputs = [], [{"k": 0, **_output(c)} for c in plain.completions]
    for run, comparison in results:
        accepted = collections.Counter(r.accepted for c in run.completions for r in c.by_round)
        row = dataclasses.asdict(comparison)
        row["plain"] |= _spread(plain)
        row["speculative"] |= _spread(run)
        row["rounds_by_accepted"] = [accepted[count] for count in range(comparison.k + 1)]
        figures.append(row | {"simulated_alpha": study.simulated_alpha or None})
        outputs += [{"k": comparison.k, **_output(c)} for c in run.completions]
    return figures, outputs


def _spread(run: Run) -> Json:
    """How latency varies between batches."""
    totals = [1e3 * (batch.prefill + batch.decoding) for batch in run.timings]
    percentiles = np.percentile(totals, [50, 90, 99]).tolist()
    return {
        "latency_ms": dict(zip(("p50", "p90", "p99"), percentiles, strict=True)),
        "ms_per_token_std": float(np.std([1e3 * b.decoding / b.tokens for b in run.timings])),
    }


def _score(
    materials: Materials, engine: Engine, rows: Sequence[Row], progress: Progress
) -> tuple[Json, list[Json]]:
    outputs = []
    for update in engine.updates(rows, streaming=False):
        assert update.completion is not None
        if update.completion.finish_reason == "error":
            raise InputError(f"the target's logits are not finite for {update.completion.id!r}")
        outputs.append(_output(update.completion))
        progress(1 / len(rows))
    scores = materials.task(materials.study.scored).score([output["text"] for output in outputs])
    return {name: dataclasses.asdict(score) for name, score in scores.items()}, outputs


def _judge_draft(
    cell: Cell, materials: Materials, rows: Sequence[Row], plain: Sequence[Json], progress: Progress
) -> tuple[list[Json], list[Json]]:
    study = materials.study
    # α takes one sample of each example: the others would add time, and no new prompts.
    firsts, texts = rows[:: study.samples], [output["tokens"] for output in plain[:: study.samples]]

    def overlaps(lenience: float) -> list[np.ndarray]:
        scores = replay(materials.engine(cell.draft, 1), firsts, texts, lenience)
        return [np.asarray(score.overlap, np.float64) for score in scores]

    exact = overlaps(1.0)
    categories = [example.category for example in materials.task(study.scored).examples]
    row = {
        "examples": len(firsts),
        "tokens": sum(map(len, texts)),
        "alpha": _mean(exact),
        "alpha_by_category": {
            name: _mean(
                [one for one, category in zip(exact, categories, strict=True) if category == name]
            )
            for name in sorted(filter(None, set(categories)))
        },
        # Lenience leaves a greedy row as it is.
        "lossy_alpha": {
            f"{value:g}": _mean(overlaps(value)) for value in study.leniences if cell.temperature
        },
    }
    outputs: list[Json] = []
    if study.score_speculative and (ks := ks_of(study.drafts[cell.draft], cell.temperature)):
        k = ks[len(ks) // 2]
        scores, outputs = _score(materials, materials.engine(cell.draft, k), rows, progress)
        same = [
            ours["tokens"] == theirs["tokens"] for ours, theirs in zip(outputs, plain, strict=True)
        ]
        row |= {"k": k, "scores": scores, "identical": sum(same) / len(same)}
    return [row], outputs


def _mean(per_example: Sequence[np.ndarray]) -> Json:
    """The mean over all tokens, with an interval over examples."""
    sums, counts = [float(one.sum()) for one in per_example], list(map(len, per_example))
    interval = bootstrap(lambda sums, counts: sums.sum() / counts.sum(), sums, counts)
    return {"value": min(1.0, sum(sums) / sum(counts)), "interval": interval}
