"""What is measured: a pair of models, its peers, and prompts apart from those for tuning."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from specjax import Request, Settings
from specjax.tasks import load_task

Draw = Callable[[int, Path | None], list[Request]]  # A smaller count gives the first of the same.


@dataclasses.dataclass(frozen=True)
class Suite:
    target: str
    draft: str
    peers: tuple[str, ...]
    draw: Draw


def _sentences(count: int, data_dir: Path | None) -> list[Request]:
    return load_task("wmt_ende", "t5", count=count, data_dir=data_dir).requests(Settings())


def _chat_and_code(count: int, data_dir: Path | None) -> list[Request]:
    """By turns. Code has no stop strings here, since not every peer takes them."""
    chat, code = (
        load_task(name, style, count=-(-count // 2), data_dir=data_dir).requests(Settings())
        for name, style in (("spec_bench", "chat"), ("humaneval", "plain"))
    )
    return [one.replace(stop=()) for pair in zip(chat, code, strict=True) for one in pair][:count]


SUITES = {
    "t5": Suite(
        "google-t5/t5-large", "google-t5/t5-small", ("transformers", "ctranslate2"), _sentences
    ),
    "smollm2": Suite(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("transformers", "llama.cpp"),
        _chat_and_code,
    ),
}
