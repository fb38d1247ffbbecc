"""How each kind of model is asked to do a task."""

import dataclasses
from collections.abc import Sequence

from specjax.errors import InputError
from specjax.tasks.task import Example, Wording

STYLES = ("t5", "flan", "few_shot", "chat", "plain")


@dataclasses.dataclass(frozen=True)
class Phrases:
    prefix: str  # What the original T5 was trained on.
    instruction: str
    source_label: str
    answer_label: str


TRANSLATE = Phrases(
    "translate English to German: ", "Translate this sentence into German.", "English", "German"
)
HIGHLIGHTS = Phrases("summarize: ", "Write highlights for this article.", "Article", "Highlights")
ONE_SENTENCE = Phrases(
    "summarize: ", "Summarize this article in one sentence.", "Article", "Summary"
)


def word(phrases: Phrases | None, style: str, shots: Sequence[Sequence[Example]] = ()) -> Wording:
    """Without phrases the sources are already prompts, and only a chat template can be added."""
    if style not in STYLES:
        raise InputError(f"style must be one of {', '.join(STYLES)}, not {style!r}")
    if phrases is None or style == "plain":
        return Wording(chat=style == "chat")
    if style == "t5":
        return Wording(phrases.prefix)
    if style != "few_shot":
        return Wording(f"{phrases.instruction}\n\n", chat=style == "chat")
    before, after = f"{phrases.source_label}: ", f"\n{phrases.answer_label}:"
    return Wording(before, after, stop=("\n\n", f"\n{phrases.source_label}:"), shots=shots)
