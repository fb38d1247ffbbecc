"""Measures one cell of a study: timings, acceptance rates or scores."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from specjax.engine import Engine
from specjax.engine.completion import all_sound
from specjax.engine.tokenizing import TokenizedRequest
from specjax.experiments.config_fields import scored_k
from specjax.experiments.plan import Cell, Part
from specjax.experiments.replayed import replayable, replayed_rows
from specjax.experiments.rows import about_draft, output_of, ratio
from specjax.experiments.study_inputs import StudyInputs
from specjax.experiments.tasks import scores_of
from specjax.experiments.workdir import Json
from specjax.measure.comparison import PASS_SAMPLES, Run, compare
from specjax.measure.costs import PassTimer
from specjax.measure.replay import overlaps
from specjax.measure.timing import speedup_interval, summarise, time_ratio
from specjax.system.intervals import bootstrap
from specjax.system.progress import progress
from specjax.training.teacher import decode_tokens


def measure(
    cell: Cell, parts: Sequence[Part], inputs: StudyInputs, earlier: Callable[[Cell], Json]
) -> Json:
    """Measures some parts of a cell.

    Args:
        cell: A cell of the kind timing, plain, alpha or speculative.
        parts: The parts that it lacks.
        inputs: Its study's engines and requests.
        earlier: Reads what has been saved of this cell, or of one that it needs.

    Returns:
        The `figures`, which go into the summary and are one for each part, and the `outputs`, which
        hold text and do not.
    """
    study, outputs = inputs.study, list[Json]()
    needed = earlier(other)["outputs"] if (other := cell.needs(inputs.config)) else []
    if cell.kind == "timing":
        figures, outputs = _timings(cell, parts, inputs, needed, earlier(cell)["figures"])
    elif cell.kind == "alpha":
        figures = _alphas(cell, [label for (label,) in parts], inputs, needed)
    elif cell.kind == "plain":
        scores, outputs = _score(cell, inputs, inputs.plain)
        figures = [{"examples": study.scored, "samples": study.samples, "scores": scores}]
    else:
        k = scored_k(study.drafts[cell.draft], cell.temperature)
        scores, outputs = _score(cell, inputs, inputs.engine(cell.draft, k))
        same = np.mean([a["tokens"] == b["tokens"] for a, b in zip(outputs, needed, strict=True)])
        figures = [{"draft": cell.draft, "k": k, "scores": scores, "identical": float(same)}]
    about = {"study": cell.study, "temperature": cell.temperature}
    return {"figures": [about | row for row in figures], "outputs": outputs}


def _timings(
    cell: Cell, parts: Sequence[Part], inputs: StudyInputs, agreed: list[Json], earlier: list[Json]
) -> tuple[list[Json], list[Json]]:
    """Replays the parts that allow it, and runs the others."""
    labels = dict.fromkeys(label for label, _ in parts if agreed)
    labels = dict.fromkeys(one for one in labels if replayable(inputs, one, cell.temperature))
    rows, outputs = dict[Part, Json](), list[Json]()
    if replayed := [part for part in parts if part[0] in labels]:
        rows = replayed_rows(inputs, cell.temperature, replayed, agreed, earlier)
    if real := [part for part in parts if part not in rows]:
        measured, outputs = _time(cell, real, inputs)
        rows |= measured
    requests = inputs.tokenized(inputs.study.timed, cell.temperature)
    length = {"prompt_tokens": float(np.mean([len(one.prompt) for one in requests]))}
    return [rows[part] | length for part in parts], outputs


def _time(
    cell: Cell, parts: Sequence[Part], inputs: StudyInputs
) -> tuple[dict[Part, Json], list[Json]]:
    study = inputs.study
    rows = inputs.tokenized(study.timed, cell.temperature)
    rows = rows[: len(rows) - len(rows) % cell.batch_size]  # Only whole batches are timed.
    # A gain over the baseline needs both in one run, even if the baseline has its row already.
    baselines = {(study.baseline, k) for _, k in parts} & set(cell.parts(inputs.config))
    timed = list(dict.fromkeys([*parts, *sorted(baselines)]))
    engines = [inputs.engine(*one).replace(batch_size=cell.batch_size) for one in timed]
    plain, results = compare(
        engines, rows, predict=not study.unpredicted, share_prefill=study.shared_prefill
    )
    categories = [example.category for example in inputs.task(study.timed).examples]
    figures, outputs = dict[Part, Json](), [{"k": 0, **output_of(c)} for c in plain.completions]
    runs = dict(zip(timed, (run for run, _ in results), strict=True))
    for (label, k), (run, comparison) in zip(parts, results, strict=False):
        accepted = collections.Counter(r.accepted for c in run.completions for r in c.by_round)
        row = about_draft(label, inputs) | dataclasses.asdict(comparison)
        row["plain"] |= _spread(plain)
        row["speculative"] |= _spread(run)
        row["rounds_by_accepted"] = [accepted[count] for count in range(comparison.k + 1)]
        row["by_category"] = _by_category(plain, run, categories) if cell.batch_size == 1 else {}
        row["tokens_per_round_interval"] = ratio(*_tokens_and_rounds(run))["interval"]
        if label != study.baseline and (baseline := runs.get((study.baseline, k))):
            row["gains"] = _gains(baseline, run)
        figures[label, k] = row | {"simulated_alpha": study.simulated_alpha or None}
        outputs += [{"draft": label, "k": comparison.k, **output_of(c)} for c in run.completions]
    if study.replay and cell.batch_size == 1:
        shared = _alpha_and_c(dict(sorted(parts)), inputs, rows, plain)
        for (label, _), row in figures.items():
            row |= {name: value for name, value in shared[label].items() if not row.get(name)}
    return figures, outputs


def _alpha_and_c(
    longest: dict[str, int], inputs: StudyInputs, rows: Sequence[TokenizedRequest], plain: Run
) -> dict[str, Json]:
    """Gives drafts that are run the two figures that a replayed one has, so that they compare."""
    drafters: list = [inputs.engine(label, 1).drafter for label in longest]
    texts = [completion.tokens for completion in plain.completions]
    shared, figures = overlaps(inputs.plain, drafters, rows, texts, (1.0,)), {}
    with progress("Timing single passes"):
        for at, (label, k) in enumerate(longest.items()):
            timer = PassTimer(inputs.engine(label, k).replace(batch_size=1), rows[:1], (1, 1))
            timer.sample(PASS_SAMPLES)
            alpha = _mean([one[:, at, 0] for one in shared])
            figures[label] = {"alpha": alpha, "c": timer.costs().c}
    return figures


def _tokens_and_rounds(run: Run) -> tuple[list[int], list[int]]:
    return [len(c.tokens) for c in run.completions], [c.rounds for c in run.completions]


def _gains(baseline: Run, run: Run) -> Json:
    """Returns the ratios to the baseline draft, with intervals paired by prompt and by batch."""
    (old_tokens, old_rounds), (tokens, rounds) = map(_tokens_and_rounds, (baseline, run))
    columns = (old_rounds, old_tokens, rounds, tokens)
    return {
        "tokens_per_round": {
            "value": time_ratio(*columns),
            "interval": bootstrap(time_ratio, *columns),
        },
        "speed": {
            "value": baseline.side.ms_per_token / run.side.ms_per_token,
            "interval": speedup_interval(baseline.timings, run.timings),
        },
    }


def _by_category(plain: Run, run: Run, categories: Sequence[str | None]) -> Json:
    def figures(name: str) -> Json:
        slow, fast = (
            summarise(
                [one for one, own in zip(side.timings, categories, strict=True) if own == name]
            )
            for side in (plain, run)
        )
        return {
            "prompts": categories.count(name),
            "tokens_per_round": fast.ms_per_round / fast.ms_per_token,
            "speedup": slow.ms_per_token / fast.ms_per_token,
        }

    return {name: figures(name) for name in sorted(filter(None, set(categories)))}


def _spread(run: Run) -> Json:
    """Returns how latency varies between batches."""
    totals = [1e3 * (batch.prefill + batch.decoding) for batch in run.timings]
    percentiles = np.percentile(totals, [50, 90, 99]).tolist()
    return {
        "latency_ms": dict(zip(("p50", "p90", "p99"), percentiles, strict=True)),
        "ms_per_token_std": float(np.std([1e3 * b.decoding / b.tokens for b in run.timings])),
    }


def _score(cell: Cell, inputs: StudyInputs, engine: Engine) -> tuple[Json, list[Json]]:
    study = inputs.study
    rows = inputs.tokenized(study.scored, cell.temperature, study.samples)
    # Prompts of like length share a batch, which then has less padding and ends sooner.
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].prompt))
    outputs: list[Json] = [{}] * len(rows)
    with progress("Decoding", len(rows)) as advance:
        for output in engine.job([rows[index] for index in order]):
            assert output.completion is not None
            all_sound([output.completion])
            outputs[order[output.id]] = output_of(output.completion)
            advance(1)
    return scores_of(inputs.task(study.scored), [output["text"] for output in outputs]), outputs


def _alphas(
    cell: Cell, labels: list[str], inputs: StudyInputs, plain: Sequence[Json]
) -> list[Json]:
    study = inputs.study
    # One sample of each example: the others would add time, and no new prompts.
    rows = inputs.tokenized(study.scored, cell.temperature, study.samples)[:: study.samples]
    texts = [output["tokens"] for output in plain[:: study.samples]]
    if inputs.plain.runner.speech:  # Those tokens may be of several windows. α is for the first.
        firsts = (row.audio and next(row.audio.recording.windows()) for row in rows)
        rows = [dataclasses.replace(row, audio=one) for row, one in zip(rows, firsts, strict=True)]
        texts = decode_tokens(inputs.plain, rows)
    leniences = study.leniences if cell.temperature else ()  # They leave a greedy row as it is.
    scored = list(dict.fromkeys([*labels, *filter(None, [study.baseline])]))
    drafters: list = [inputs.engine(label, 1).drafter for label in scored]
    shared = overlaps(inputs.plain, drafters, rows, texts, (1.0, *leniences))
    categories = [example.category for example in inputs.task(study.scored).examples]

    def alpha(draft: int, lenience: int = 0, category: str | None = None) -> Json:
        pairs = zip(shared, categories, strict=True)
        return _mean([one[:, draft, lenience] for one, own in pairs if category in (None, own)])

    def gain(draft: int) -> Json:
        """Returns the gain over the baseline draft's α, along the same tokens."""
        baseline = scored.index(study.baseline)
        sums = [float((one[:, draft, 0] - one[:, baseline, 0]).sum()) for one in shared]
        return {} if draft == baseline else {"gain": ratio(sums, list(map(len, shared)))}

    return [
        about_draft(label, inputs)
        | (gain(draft) if study.baseline else {})
        | {
            "examples": len(rows),
            "tokens": sum(map(len, texts)),
            "alpha": alpha(draft),
            "alpha_by_category": {
                name: alpha(draft, category=name) for name in sorted(filter(None, set(categories)))
            },
            "lossy_alpha": {f"{value:g}": alpha(draft, i) for i, value in enumerate(leniences, 1)},
        }
        for draft, label in enumerate(labels)
    ]


def _mean(per_example: Sequence[np.ndarray]) -> Json:
    """Returns the mean over all tokens, with a bootstrap interval over examples."""
    mean = ratio([float(one.sum()) for one in per_example], list(map(len, per_example)))
    return mean | {"value": min(1.0, mean["value"])}
