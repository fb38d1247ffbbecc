"""Distillation for code: trained on MBPP's problems, and measured on HumanEval's.

python -m experiments.run --config configs/distill_humaneval.py:cpu --workdir DIR
"""

from typing import Any

from ml_collections import ConfigDict

from configs import distill
from configs.chen import SIXTEEN_CHIPS, SMOL
from configs.common import experiment, pick, task, training

NAME = "distill_humaneval"
SHALLOW_LAYERS = 8  # Of 30.


def _pair(
    target: str, small: str, max_new_tokens: int, timed: int, **recipe: Any
) -> tuple[ConfigDict, ConfigDict]:
    """The training, and its study."""
    limit: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    after = training(target, task("mbpp", split="train"), small, **limit, **recipe)
    measured = distill.before_and_after(
        target, small, ["after"], task("humaneval"), k=4, timed=timed, scored=164, **limit
    )
    return after, measured


def _cpu() -> ConfigDict:
    """The whole draft, which has little to learn; and a shallow one, cut from it."""
    smol = SMOL.format("360M"), SMOL.format("135M")
    after, whole = _pair(*smol, 96, timed=16, steps=40, held_out=48, evaluations=4)
    cut, shallow = _pair(*smol, 96, timed=16, steps=58, held_out=48, evaluations=4)
    cut.layers = tuple(range(SHALLOW_LAYERS))
    shallow.drafts.before.layers, shallow.drafts.after.model = SHALLOW_LAYERS, "trained/shallow"
    shallow.drafts.before.ks = shallow.drafts.after.ks = (2,)
    shallow.scored = 32
    whole.shared_prefill = shallow.shared_prefill = True
    studies, trainings = {"llama": whole, "shallow": shallow}, {"after": after, "shallow": cut}
    return experiment(NAME, "cpu", studies, trainings=trainings)


def _tpu() -> ConfigDict:
    llama = "meta-llama/Llama-3."
    after, measured = _pair(llama + "1-70B", llama + "2-1B", 512, timed=164, steps=500, data="mix")
    return experiment(NAME, "tpu", {"llama": measured}, SIXTEEN_CHIPS, trainings={"after": after})


def get_config(preset: str = "") -> ConfigDict:
    taught = task("mbpp", split="train", max_source_tokens=24)
    tiny = distill.tiny(NAME, "llama", taught, task("humaneval"))
    return pick(preset, tiny=tiny, cpu=_cpu(), tpu=_tpu())
