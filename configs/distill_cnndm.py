"""Distillation on CNN/DailyMail.

python -m experiments.run --config configs/distill_cnndm.py:cpu --workdir DIR
"""

from ml_collections import ConfigDict

from configs import distill
from configs.common import experiment, pick, task, training
from configs.leviathan import T5

NAME = "distill_cnndm"


def _articles(split: str, max_source_tokens: int = 250) -> ConfigDict:
    return task("cnn_dailymail", "t5", split=split, max_source_tokens=max_source_tokens)


def _cpu() -> ConfigDict:
    target, small = T5 + "base", T5 + "small"
    after = training(
        target, _articles("train"), small, max_new_tokens=96, steps=160, batch_size=8, held_out=32
    )
    measured = distill.before_and_after(
        target, small, ["after"], _articles("test"), k=3, max_new_tokens=96, timed=30, scored=200
    )
    return experiment(NAME, "cpu", {"t5": measured}, trainings={"after": after})


def get_config(preset: str = "") -> ConfigDict:
    return pick(
        preset,
        tiny=distill.tiny(NAME, "t5", _articles("train", 24), _articles("test", 24)),
        cpu=_cpu(),
        tpu=distill.small_for_xxl(NAME, "cnn_dailymail", 500, examples=280_000),
    )
