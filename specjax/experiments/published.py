"""The papers' own figures, by config name, to print beside ours.

A row with random weights never gets one, since its figures say nothing of any paper's.
"""

from typing import NamedTuple

from specjax.experiments.naming import is_random
from specjax.experiments.results import Summary
from specjax.experiments.workdir import Json


class Timed(NamedTuple):
    """A row of Leviathan et al.'s tables. `expected` is the speed-up by their Theorem 3.8."""

    k: int
    alpha: float
    c: float
    expected: float
    speedup: float


# Leviathan, Kalman and Matias (arXiv 2211.17192), Tables 2 and 4, by draft and temperature.
LEVIATHAN = {
    "leviathan_ende": {
        ("small", 0.0): Timed(7, 0.75, 0.02, 3.2, 3.4),
        ("base", 0.0): Timed(7, 0.80, 0.04, 3.3, 2.8),
        ("large", 0.0): Timed(7, 0.82, 0.11, 2.5, 1.7),
        ("small", 1.0): Timed(7, 0.62, 0.02, 2.3, 2.6),
        ("base", 1.0): Timed(5, 0.68, 0.04, 2.4, 2.4),
        ("large", 1.0): Timed(3, 0.71, 0.11, 2.0, 1.4),
    },
    "leviathan_cnndm": {
        ("small", 0.0): Timed(5, 0.65, 0.02, 2.4, 3.1),
        ("base", 0.0): Timed(5, 0.73, 0.04, 2.6, 3.0),
        ("large", 0.0): Timed(3, 0.74, 0.11, 2.0, 2.2),
        ("small", 1.0): Timed(5, 0.53, 0.02, 1.9, 2.3),
        ("base", 1.0): Timed(3, 0.55, 0.04, 1.8, 2.2),
        ("large", 1.0): Timed(3, 0.56, 0.11, 1.6, 1.7),
    },
}
# Table 3's n-gram drafts: α at temperatures 0 and 1.
_NGRAM_ALPHA = {
    ("ende", "unigram"): (0.08, 0.07),
    ("ende", "bigram"): (0.20, 0.19),
    ("cnndm", "unigram"): (0.13, 0.08),
    ("cnndm", "bigram"): (0.23, 0.16),
}
# Table 5: α on EnDe at temperature 1, by lenience.
_LENIENT_ALPHA = {
    "unigram": {0.5: 0.10, 0.3: 0.11, 0.1: 0.16},
    "bigram": {0.5: 0.23, 0.3: 0.25, 0.1: 0.32},
    "small": {0.5: 0.71, 0.3: 0.76, 0.1: 0.84},
    "base": {0.5: 0.80, 0.3: 0.83, 0.1: 0.90},
}


class Chinchilla(NamedTuple):
    """A row of Chen et al.'s Table 1. Times are for one token."""

    metric: str
    plain_score: float
    speculative_score: float
    plain_ms: float
    speculative_ms: float
    speedup: float  # As printed; for XSum with nucleus sampling the times give 1.875.


# Chen et al. (arXiv 2302.01318), Table 1, by temperature.
CHEN_K = 4
_CHEN = {
    "chen_xsum": {
        1.0: Chinchilla("rouge2", 11.2, 11.4, 14.1, 7.52, 1.92),
        0.0: Chinchilla("rouge2", 15.7, 15.6, 14.1, 7.00, 2.01),
    },
    "chen_humaneval": {0.8: Chinchilla("pass@100", 45.1, 47.0, 14.1, 5.73, 2.46)},
}


# The DSpark paper (DeepSeek, 2026), Table 1: tokens per round for Qwen3-8B, with chains of 7 at
# temperature 1. Its prompts are its own.
_DSPARK = {
    "deepseek-ai/eagle3_qwen3_8b_ttt7": {"gsm8k": 5.30, "humaneval": 4.33, "mt_bench": 2.66},
    "deepseek-ai/dflash_qwen3_8b_block7": {"gsm8k": 5.33, "humaneval": 4.64, "mt_bench": 3.11},
    "deepseek-ai/dspark_qwen3_8b_block7": {"gsm8k": 6.17, "humaneval": 5.52, "mt_bench": 3.72},
}


def tokens_per_round(summary: Summary, row: Json) -> float | None:
    """Returns the published acceptance length of this very drafter, in the same setting."""
    study = summary.config["studies"][row["study"]]
    draft = study["drafts"][row["draft"]]
    setting = (study["target"], row["k"], row["temperature"], draft.get("tree", 0))
    if setting != ("Qwen/Qwen3-8B", 7, 1, 0):
        return None
    return _DSPARK.get(draft["model"], {}).get(study["task"]["name"])


def timing(summary: Summary, row: Json) -> Timed | Chinchilla | None:
    """Returns a paper's row for a timing that has the paper's K, or the draft's only K."""
    if row["batch_size"] > 1 or is_random(summary, row):
        return None
    if chen := scores(summary, row):
        return chen if row["k"] == CHEN_K else None
    paper = LEVIATHAN.get(summary.config["name"], {}).get((row["draft"], row["temperature"]))
    keys = ("study", "draft", "temperature")
    ks = {one["k"] for one in summary.timing if all(one[key] == row[key] for key in keys)}
    return paper if paper and (paper.k == row["k"] or len(ks) == 1) else None


def scores(summary: Summary, row: Json) -> Chinchilla | None:
    """Returns Chen et al.'s row for this task and temperature, if they have one."""
    table = {} if is_random(summary, row) else _CHEN.get(summary.config["name"], {})
    return table.get(row["temperature"])


def alpha(summary: Summary, row: Json, lenience: float = 1.0) -> float | None:
    """Returns Leviathan et al.'s acceptance rate for this setting, if they give one."""
    name, study, draft = summary.config["name"], row["study"], row["draft"]
    temperature = row["temperature"]
    if is_random(summary, row):
        return None
    if lenience != 1:
        is_table_5 = (name, study, temperature) == ("leviathan_alpha", "ende", 1)
        return _LENIENT_ALPHA.get(row["draft"], {}).get(lenience) if is_table_5 else None
    if name == "leviathan_alpha":
        if (study, draft) in _NGRAM_ALPHA and temperature in (0, 1):
            return _NGRAM_ALPHA[study, draft][int(temperature)]
        name = f"leviathan_{study}"
    paper = LEVIATHAN.get(name, {}).get((draft, temperature))
    return None if paper is None else paper.alpha
