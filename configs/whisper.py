"""Speech: a smaller Whisper as the draft, and drafts that are trained on unlabelled audio.

    scripts/speech_data DATA
    specjax run whisper:cpu --workdir DIR --config.data_dir=DATA

Any folder with speech_test.jsonl and speech_train.jsonl will do, whose clips last up to 30 s.
"""

from typing import Any

from ml_collections import ConfigDict

from specjax.experiments.builders import draft, experiment, pick, study, task, training

WHISPER = "openai/whisper-"
Parts = tuple[dict[str, ConfigDict], ConfigDict]  # Trainings, and the study.


def _trained(target: str, **recipe: Any) -> dict[str, ConfigDict]:
    """Both read the target's own encoding of the audio."""
    clips = task("speech", split="train")
    return {name: training(target, clips, method=name, **recipe) for name in ("distill", "eagle")}


def _tiny() -> Parts:
    target = "random:whisper-tiny"
    drafts = {
        "small": draft(f"{target}:1", (2,)),
        "distill": draft("trained/distill", (2,)),
        "eagle": draft("trained/eagle", (2,)),
    }
    sizes: dict[str, Any] = {"timed": 2, "scored": 2, "max_new_tokens": 8, "timestamps": True}
    trainings = _trained(target, steps=2, evaluations=1, max_new_tokens=8, batch_size=2)
    return trainings, study(target, drafts, task("speech"), scored_drafts=("small",), **sizes)


def _cpu() -> Parts:
    target = WHISPER + "small"
    drafts = {
        "tiny": draft(WHISPER + "tiny", (4, 8)),
        "base": draft(WHISPER + "base", (8,)),
        "self": draft("self", (4,)),
        "distill": draft("trained/distill", (2,)),
        "eagle": draft("trained/eagle", (2,)),
    }
    sizes: dict[str, Any] = {"timed": 16, "scored": 16, "max_new_tokens": 224, "unpredicted": True}
    trainings = _trained(target, steps=60, evaluations=3, max_new_tokens=128, batch_size=4)
    return trainings, study(target, drafts, task("speech"), scored_drafts=("tiny",), **sizes)


def _gpu() -> Parts:
    """Distil-Whisper's pair: large-v2, with the draft that shares its encoder, and with tiny."""
    drafts = {
        "distil": draft("distil-whisper/distil-large-v2", (3, 5, 8)),
        "tiny": draft(WHISPER + "tiny", (3, 5, 8)),
    }
    sizes: dict[str, Any] = {"timed": 16, "scored": 16, "max_new_tokens": 224}
    fields = {"scored_drafts": ("distil",), "batch_sizes": (1, 8), **sizes}
    return {}, study(WHISPER + "large-v2", drafts, task("speech"), **fields)


def get_config(preset: str = "") -> ConfigDict:
    trainings, speech = pick(preset, tiny=_tiny, cpu=_cpu, gpu=_gpu)()
    # As in `load`: with the CPU kernels, drafts are in int8, and `self` is in int4.
    fields: dict[str, Any] = (
        {"draft_quantize": "auto", "scoring_batch_size": 8} if preset == "cpu" else {}
    )
    return experiment("whisper", preset, {"speech": speech}, trainings=trainings, **fields)
