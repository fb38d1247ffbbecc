"""Today's drafters on GSM8K, HumanEval and MT-Bench: EAGLE-3, DFlash and DSpark.

`gpu` and `tpu` run Qwen3-8B with the drafters of the DSpark paper's Table 1. `cpu` trains EAGLE-3
and DFlash for SmolLM2-360M and DFlash for T5, and looks for the best method for SmolLM3-3B.

specjax run modern:cpu --workdir DIR
"""

from typing import Any

from ml_collections import ConfigDict

from specjax.experiments.builders import draft, experiment, pick, study, task, training
from specjax.experiments.setups.chen import SMOL
from specjax.experiments.setups.leviathan import T5

TASKS = ("gsm8k", "humaneval", "mt_bench")
NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
TIMED_ONLY: dict[str, Any] = {"unpredicted": True, "shared_prefill": True}
Parts = tuple[dict[str, ConfigDict], dict[str, ConfigDict]]  # Trainings, and studies.


def _published() -> Parts:
    chains = {
        "eagle3": draft("deepseek-ai/eagle3_qwen3_8b_ttt7", (7,), verifier="token"),
        "dflash": draft("deepseek-ai/dflash_qwen3_8b_block7", (7,), verifier="token"),
        "dspark": draft("deepseek-ai/dspark_qwen3_8b_block7", (7,), verifier="token"),
    }
    others = {
        "dflash_tree": draft("z-lab/Qwen3-8B-DFlash-b16", (15,), tree=63),
        "pard": draft("amd/PARD-Qwen3-0.6B", (8,)),
    }
    fields = {"temperatures": (0.0, 1.0), "timed": 80, "max_new_tokens": 2048, "unpredicted": True}
    return {}, {
        name: study("Qwen/Qwen3-8B", chains | others, task(name, "chat"), **fields, **NO_THINKING)
        for name in TASKS
    }


def _smollm2() -> Parts:
    target, problems = SMOL.format("360M"), task("gsm8k", "chat", split="train")
    # The taps are the same, so that the target writes its text once.
    shared: dict[str, Any] = {"examples": 3264, "max_new_tokens": 192, "draft_vocab": 4096}
    shared |= {"hidden_layers": (2, 16, 29, 31), "evaluations": 12}
    trainings = {
        "eagle3": training(target, problems, method="eagle3", steps=600, **shared),
        "dflash": training(target, problems, method="dflash", steps=400, **shared),
    }
    trees = {
        "model": draft(SMOL.format("135M"), (3,)),
        "eagle3_tree_7": draft("trained/eagle3", (4,), tree=7),
        "dflash_tree_7": draft("trained/dflash", (5,), tree=7),
    }
    others = {
        "eagle3": draft("trained/eagle3", (4,)),
        "eagle3_tree_15": draft("trained/eagle3", (6,), tree=15),
        "dflash": draft("trained/dflash", (4,)),
        "dflash_tree_15": draft("trained/dflash", (7,), tree=15),
    }

    def on(name: str, drafts: dict[str, ConfigDict], timed: int) -> ConfigDict:
        fields = {"timed": timed, "max_new_tokens": 192, **TIMED_ONLY}
        return study(target, drafts, task(name, "chat"), **fields)

    # They are trained on arithmetic alone, so the other two tasks show how that carries over.
    studies = {name: on(name, trees, 10) for name in TASKS}
    return trainings, studies | {"gsm8k": on("gsm8k", trees | others, 24)}


def _smollm3() -> Parts:
    """It has no small sibling, and SmolLM2 has another tokenizer."""
    drafts = {
        "lookup": draft("lookup", (10,)),
        "recycle": draft("recycle", (4,), tree=7, warm_up=2),
        "self": draft("self", (4,)),
        "other_tokenizer": draft(SMOL.format("360M"), (3,), intersect_tokenizers=True),
    }
    fields = {"timed": 8, "max_new_tokens": 96, **NO_THINKING, **TIMED_ONLY}
    questions = task("gsm8k", "chat")
    return {}, {"smollm3": study("HuggingFaceTB/SmolLM3-3B", drafts, questions, **fields)}


def _t5() -> Parts:
    target, sentences = T5 + "base", task("wmt_ende", "t5", split="train")
    recipe: dict[str, Any] = {"examples": 4064, "max_new_tokens": 64, "steps": 750, "k": 3}
    recipe["method_options"] = {"markov_rank": 64, "sample_from_anchor": True}  # As in DSpark.
    trainings = {"t5_dflash": training(target, sentences, method="dflash", **recipe)}
    drafts = {
        "model": draft(T5 + "small", (3,)),
        "dflash": draft("trained/t5_dflash", (3,), tree=4),
    }
    fields = {"timed": 30, "max_new_tokens": 64, **TIMED_ONLY}
    return trainings, {"t5": study(target, drafts, task("wmt_ende", "t5"), **fields)}


def _tiny() -> Parts:
    target, problems = "random:qwen3-tiny", task("gsm8k", split="train", max_source_tokens=24)
    recipe: dict[str, Any] = {"steps": 2, "evaluations": 1, "k": 2, "max_new_tokens": 8}
    trainings = {
        one: training(target, problems, method=one, **recipe) for one in ("eagle3", "dflash")
    }
    drafts = {
        "eagle3": draft("trained/eagle3", (2,)),
        "dflash": draft("trained/dflash", (2,), tree=4),
    }
    questions = task("gsm8k", max_source_tokens=24)
    return trainings, {
        "gsm8k": study(target, drafts, questions, timed=2, max_new_tokens=8, **TIMED_ONLY)
    }


def get_config(preset: str = "") -> ConfigDict:
    parts = pick(
        preset, tiny=[_tiny], cpu=[_smollm2, _smollm3, _t5], gpu=[_published], tpu=[_published]
    )
    trainings, studies = (
        {name: one for part in own for name, one in part.items()}
        for own in zip(*(part() for part in parts), strict=True)
    )
    # As in `load`: with the CPU kernels, drafts are in int8, and `self` is in int4.
    rounding = "auto" if preset == "cpu" else ""
    return experiment(
        "modern", preset, studies, verifier="auto", trainings=trainings, draft_quantize=rounding
    )
