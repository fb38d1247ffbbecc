"""Distillation for code: trained on MBPP's problems, and measured on HumanEval's.

python -m experiments.run --config configs/distill_humaneval.py:cpu --workdir DIR
"""

from typing import Any

from ml_collections import ConfigDict

from configs import distill
from configs.chen import SIXTEEN_CHIPS, SMOL
from configs.common import experiment, pick, task, training

NAME = "distill_humaneval"


def _pair(
    preset: str, target: str, small: str, max_new_tokens: int, timed: int, **recipe: Any
) -> ConfigDict:
    limit: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    after = training(target, task("mbpp", split="train"), small, **limit, **recipe)
    measured = distill.before_and_after(
        target, small, ["after"], task("humaneval"), k=4, timed=timed, scored=164, **limit
    )
    measured.shared_prefill = preset == "cpu"
    return experiment(NAME, preset, {"llama": measured}, SIXTEEN_CHIPS, trainings={"after": after})


def get_config(preset: str = "") -> ConfigDict:
    smol, llama = (SMOL.format("360M"), SMOL.format("135M")), "meta-llama/Llama-3."
    taught = task("mbpp", split="train", max_source_tokens=24)
    return pick(
        preset,
        tiny=distill.tiny(NAME, "llama", taught, task("humaneval")),
        cpu=_pair("cpu", *smol, 96, timed=20, steps=40, held_out=48, evaluations=4),
        tpu=_pair("tpu", llama + "1-70B", llama + "2-1B", 512, timed=164, steps=500, data="mix"),
    )
