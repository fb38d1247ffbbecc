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
    larger: tuple[str, ...],
    k: int,
    ks: tuple[int, ...],
    batch_sizes: tuple[int, ...],
) -> dict:
    """The small draft is timed at all of `ks`, and the others at 1 and `k`."""
    small = prefix + "small"

    def one(drafts: dict, timed: int = 50, **fields: object) -> ConfigDict:
        return study(prefix + target, drafts, task("wmt_ende", style), timed=timed, **fields)

    drafts = {
        "bigram": draft("bigram", (1, k)),
        "small_cut": draft(small, (1, k), layers=4),
        "small": draft(small, ks),
    } | {size: draft(prefix + size, (1, k)) for size in larger}
    kinds = task("file:configs/kinds_of_text.jsonl", "chat")
    return {
        "drafts": one(drafts, scored=200),
        "temperature": one({"small": draft(small, (k,))}, temperatures=(0.0, 0.5, 1.0)),
        "batch": one({"small": draft(small, (k,))}, 3 * batch_sizes[-1], batch_sizes=batch_sizes),
        "kinds": study(
            SMOL.format("1.7B"), {"small": draft(SMOL.format("135M"))}, kinds, scored=16
        ),
    }


def get_config(preset: str = "") -> ConfigDict:
    drafts = {"bigram": draft("bigram", (1, 2)), "small": draft("random:t5-tiny", (2,), layers=1)}
    xxl = (FLAN, "flan", "xxl", ("base", "large"), 5, (1, 3, 5, 7, 9, 12))
    studies = pick(
        preset,
        tiny={
            "drafts": tiny_study(
                "t5", task("wmt_ende", "t5"), drafts=drafts, scored_drafts=(), batch_sizes=(1, 2)
            )
        },
        cpu=_studies(T5, "t5", "large", ("base",), CPU_K, (1, 2, 3, 4, 6, 8), (1, 4, 16, 32)),
        tpu=_studies(*xxl, (1, 4, 16, 64)),
        gpu=_studies(*xxl, (1, 4, 16, 32)),
    )
    return experiment("sweep", preset, studies)
