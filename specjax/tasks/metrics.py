"""The tasks' metrics, each with a 95% bootstrap interval over the examples."""

import dataclasses
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from specjax.errors import InputError
from specjax.system.extras import require
from specjax.system.intervals import Interval, bootstrap

# A minus sign counts unless it joins two things, as in 3-4. Commas group thousands.
_NUMBER = re.compile(r"((?<![\w)])-)?\$?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.?\d+)")


@dataclasses.dataclass(frozen=True)
class Score:
    """A metric's result.

    Attributes:
        value: The score. The built-in metrics give it in percent.
        interval: Its 95% bootstrap interval. A single example or a SeqIO metric has none.
    """

    value: float
    interval: Interval | None = None


def _with_interval(per_example: ArrayLike, combine: Callable[[np.ndarray], float]) -> Score:
    figures = np.asarray(per_example)
    interval = bootstrap(lambda chosen: combine(figures[chosen]), range(len(figures)))
    return Score(float(combine(figures)), interval)


def bleu(references: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, Score]:
    """Computes corpus BLEU with sacreBLEU's defaults: cased, 13a tokens, exponential smoothing.

    Args:
        references: The right answer for each example.
        answers: The samples for each example.

    Returns:
        The score, under "bleu".
    """
    from sacrebleu import BLEU  # It is slow to import.

    metric = BLEU()

    def counts(reference: str, samples: Sequence[str]) -> list[int]:
        result = metric.corpus_score(list(samples), [[reference] * len(samples)])
        return [result.sys_len, result.ref_len, *result.counts, *result.totals]

    def combine(rows: np.ndarray) -> float:
        length, reference_length, *ngrams = rows.sum(0).tolist()
        return metric.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, "exp").score

    return {"bleu": _with_interval(list(map(counts, references, answers)), combine)}


def rouge(references: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, Score]:
    """Computes ROUGE's mean F1, with stemming. The arguments are those of `bleu`.

    Returns:
        The scores under "rouge1", "rouge2" and "rougeL", which is over the whole text and not
        sentence by sentence.
    """
    from rouge_score.rouge_scorer import RougeScorer  # It is slow to import.

    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(kinds, use_stemmer=True)
    scores = [
        [scorer.score(reference, sample) for sample in samples]
        for reference, samples in zip(references, answers, strict=True)
    ]
    return {
        kind: _with_interval([[100 * one[kind].fmeasure for one in row] for row in scores], np.mean)
        for kind in kinds
    }


def word_error_rate(
    references: Sequence[str], answers: Sequence[Sequence[str]]
) -> dict[str, Score]:
    """Computes all substitutions, deletions and insertions over all the references' words.

    Case and punctuation do not count. Numbers do, so "5" is an error for "five". The arguments are
    those of `bleu`.

    Returns:
        The score, under "wer". Lower is better.
    """
    jiwer = require("jiwer", "audio")

    def words(text: str) -> str:
        letters = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
        kept = (" " if unicodedata.category(one)[0] in "PSC" else one for one in letters)
        return " ".join("".join(kept).split())

    def counts(reference: str, samples: Sequence[str]) -> list[int]:
        said, heard = words(reference), list(map(words, samples))
        if not said:
            return [len(" ".join(heard).split()), 0]
        found = jiwer.process_words([said] * len(heard), heard)
        errors = found.substitutions + found.deletions + found.insertions
        return [errors, len(said.split()) * len(heard)]

    def combine(rows: np.ndarray) -> float:
        return 100 * rows[:, 0].sum() / max(1, rows[:, 1].sum())

    return {"wer": _with_interval(list(map(counts, references, answers)), combine)}


def mean_of(
    name: str,
    function: Callable[[str, str], float],
    references: Sequence[str],
    answers: Sequence[Sequence[str]],
) -> dict[str, Score]:
    """Returns the mean of `function(answer, reference)`, under `name`."""
    values = [
        [function(sample, reference) for sample in samples]
        for reference, samples in zip(references, answers, strict=True)
    ]
    for value in (value for row in values for value in row):
        if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
            raise InputError(f"the metric {name} must give a finite number, not {value!r}")
    return {name: _with_interval(np.array(values, float), np.mean)}


def exact_match(references: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, Score]:
    """Computes the share of answers that equal their reference, but for whitespace at the ends."""
    return mean_of("exact_match", lambda a, b: 100 * (a.strip() == b.strip()), references, answers)


def final_number(text: str) -> Fraction | None:
    """Returns the first number after GSM8K's mark ####, or else the last number in the text."""
    marked = re.search(r"####\s*(?=-?\$?\.?\d)", text)
    found = _NUMBER.findall(text[marked.end() :])[:1] if marked else _NUMBER.findall(text)
    digits = "".join(found[-1]).replace(",", "") if found else ""
    return Fraction(digits) if 0 < len(digits) <= 1000 else None  # Python refuses far longer ones.


def gsm8k_accuracy(references: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, Score]:
    """Computes the share of answers whose `final_number` is their reference's."""

    def is_right(answer: str, reference: str) -> float:
        return 100 * (
            (number := final_number(answer)) is not None and number == final_number(reference)
        )

    return mean_of("accuracy", is_right, references, answers)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Estimates the chance that at least one of k samples is correct.

    This is the unbiased estimate 1 - C(n - c, k) / C(n, k) of Chen et al. (2021), "Evaluating Large
    Language Models Trained on Code".

    Args:
        samples: The number n of samples that were drawn for the problem.
        correct: The number c of those that passed its tests.
        k: From 1 to n.
    """
    if not (1 <= k <= samples and 0 <= correct <= samples):
        raise InputError(
            f"pass@{k} cannot be estimated from {correct} correct of {samples} samples"
        )
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def pass_rates(passed: Sequence[Sequence[bool]]) -> dict[str, Score]:
    """Computes pass@1, pass@10 and pass@100, as far as each problem has that many samples.

    Args:
        passed: For each problem, whether each of its samples passed the tests.
    """
    return {
        f"pass@{k}": _with_interval(
            [100 * pass_at_k(len(row), sum(row), k) for row in passed], np.mean
        )
        for k in (1, 10, 100)
        if k <= len(passed[0])
    }
