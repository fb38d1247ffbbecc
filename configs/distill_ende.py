"""Distillation on English to German, with DistillSpec's losses and data sources compared.

python -m experiments.run --config configs/distill_ende.py:cpu --workdir DIR
"""

from ml_collections import ConfigDict

from configs import distill
from configs.common import experiment, pick, task, training
from configs.leviathan import T5

NAME = "distill_ende"


def _cpu() -> ConfigDict:
    target, small, taught = T5 + "base", T5 + "small", task("wmt_ende", "t5", split="train")
    ways = [(loss, "target") for loss in ("fkl", "rkl", "jsd", "tvd")]
    ways += [("fkl", data) for data in ("reference", "draft", "mix")]
    trainings = {
        f"{loss}_{data}": training(
            target, taught, small, examples=2464, steps=150, evaluations=5, loss=loss, data=data
        )
        for loss, data in ways
    }
    measured = distill.before_and_after(
        target, small, list(trainings), task("wmt_ende", "t5"), k=3, timed=50, scored=500
    )
    return experiment(NAME, "cpu", {"t5": measured}, trainings=trainings)


def get_config(preset: str = "") -> ConfigDict:
    def short(split: str) -> ConfigDict:
        return task("wmt_ende", "t5", split=split, max_source_tokens=24)

    return pick(
        preset,
        tiny=distill.tiny(NAME, "t5", short("train"), short("test")),
        cpu=_cpu(),
        tpu=distill.small_for_xxl(NAME, "wmt_ende", 256, examples=1_000_000),
    )
