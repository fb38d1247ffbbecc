"""Speed-up against K, draft size, temperature and batch size; and α by kind of text.

python -m experiments.run --config configs/sweep.py:cpu --workdir DIR
"""

from ml_collections import ConfigDict

from configs.chen import SMOL
from configs.common import draft, experiment, pick, study, task, tiny_study
from configs.leviathan import CPU_K, FLAN, T5


def _studies(
    prefix: str,
    style: str,
    target: str,
    sizes: tuple[str, ...],
    k: int,
    ks: tuple[int, ...],
    batch_sizes: tuple[int, ...],
) -> dict:
    small = prefix + "small"

    def one(drafts: dict, timed: int = 50, **fields: object) -> ConfigDict:
        return study(
            prefix + target,
            drafts,
            task("wmt_ende", style),
            timed=timed,
            score_speculative=False,
            **fields,
        )

    by_size = {"bigram": draft("bigram", (k,)), "small_cut": draft(small, (k,), layers=4)}
    kinds = task("file:configs/kinds_of_text.jsonl", "chat")
    return {
        "k": one({"small": draft(small, ks)}, scored=200),
        "size": one(by_size | {size: draft(prefix + size, (k,)) for size in sizes}, scored=200),
        "temperature": one({"small": draft(small, (k,))}, temperatures=(0.0, 0.5, 1.0), scored=200),
        "batch": one(
            {"small": draft(small, (k,))}, max(50, 3 * batch_sizes[-1]), batch_sizes=batch_sizes
        ),
        "kinds": study(
            SMOL.format("1.7B"), {"small": draft(SMOL.format("135M"))}, kinds, scored=16
        ),
    }


def get_config(preset: str = "") -> ConfigDict:
    bigram = {"bigram": draft("bigram", (1, 2))}
    studies = pick(
        preset,
        tiny={
            "k": tiny_study("t5", task("wmt_ende", "t5"), drafts=bigram, score_speculative=False)
        },
        cpu=_studies(T5, "t5", "large", ("small", "base"), CPU_K, (1, 2, 3, 5, 7), (1, 2, 4, 8)),
        tpu=_studies(
            FLAN, "flan", "xxl", ("small", "base", "large"), 5, (1, 3, 5, 7, 9, 12), (1, 4, 16, 64)
        ),
    )
    return experiment("sweep", preset, studies)
