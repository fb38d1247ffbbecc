"""The prompt templates that ask each kind of model to do a task."""

import dataclasses
from collections.abc import Sequence

from specjax.errors import InputError
from specjax.tasks.task import Example, PromptTemplate

STYLES = ("t5", "flan", "few_shot", "chat", "plain")


@dataclasses.dataclass(frozen=True)
class Phrases:
    """The words from which a task's template is made, in any style."""

    prefix: str  # The task prefix that the original T5 was trained with.
    instruction: str
    source_label: str  # The two labels are for few-shot prompts.
    answer_label: str


TRANSLATE = Phrases(
    "translate English to German: ", "Translate this sentence into German.", "English", "German"
)
HIGHLIGHTS = Phrases("summarize: ", "Write highlights for this article.", "Article", "Highlights")
ONE_SENTENCE = Phrases(
    "summarize: ", "Summarize this article in one sentence.", "Article", "Summary"
)
SOLVE = Phrases(
    "question: ",
    "Solve this problem step by step. End with #### and the answer, as a number.",
    "Question",
    "Answer",
)
WRITE_CODE = PromptTemplate("Complete this Python function.\n\n```python\n", "\n```", chat=True)


def make_template(
    phrases: Phrases | None, style: str, shots: Sequence[Sequence[Example]] = ()
) -> PromptTemplate:
    """Makes a task's prompt template.

    Args:
        phrases: None if the sources are prompts already, so that only "chat" changes them.
        style: One of `STYLES`.
        shots: Sets of solved examples, for the style "few_shot".
    """
    if style not in STYLES:
        raise InputError(f"style must be one of {', '.join(STYLES)}, not {style!r}")
    if phrases is None or style == "plain":
        return PromptTemplate(chat=style == "chat")
    if style == "t5":
        return PromptTemplate(phrases.prefix)
    if style != "few_shot":
        return PromptTemplate(f"{phrases.instruction}\n\n", chat=style == "chat")
    prefix, suffix = f"{phrases.source_label}: ", f"\n{phrases.answer_label}:"
    return PromptTemplate(prefix, suffix, stop=("\n\n", f"\n{phrases.source_label}:"), shots=shots)
