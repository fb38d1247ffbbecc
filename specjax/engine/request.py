"""What a caller asks for, checked as soon as it is written down."""

import dataclasses
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from specjax.audio import Audio, Window
from specjax.checkpoints.chat import Messages, plain_messages
from specjax.engine.seeds import seed_at
from specjax.errors import InputError
from specjax.options.fields import Table, is_whole
from specjax.settings import Settings

Prompt = str | Sequence[int] | Messages | Audio | Window


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt with settings of its own.

    Attributes:
        prompt: Text, a list of token ids, or a list of chat messages. For a speech model, it is an
            `Audio`, a file's path, or an array of floats at 16 kHz.
        settings: How it is decoded.
        id: Its name in completions and messages. By default that is its place among the requests.
        origin: Where it came from, such as a file and a line, for messages.
        folder: That of the file that it came from, where a speech model first looks for a path.
        before_indent: The text ends a line of code, and an indented line comes next. It then gets
            a last newline only if the tokenizer would not join that to the indent.
    """

    prompt: Prompt
    settings: Settings = dataclasses.field(default_factory=Settings)
    id: str | int | None = None
    origin: str | None = dataclasses.field(default=None, compare=False, repr=False, kw_only=True)
    folder: str = dataclasses.field(default="", compare=False, repr=False, kw_only=True)
    before_indent: bool = dataclasses.field(default=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.settings, Settings):
            raise InputError(f"a Request's settings must be a Settings, not {self.settings!r}")
        if not is_prompt(self.prompt):
            raise InputError(
                "a prompt must be text, a list of token ids, a list of messages or an Audio, not "
                f"{str(self.prompt)[:80]!r}"
            )
        object.__setattr__(self, "prompt", _plain_prompt(self.prompt))
        if isinstance(self.id, np.generic):
            object.__setattr__(self, "id", self.id.item())

    def replace(self, **settings: Any) -> "Request":
        """Returns a copy with some of its settings changed."""
        return dataclasses.replace(self, settings=self.settings.replace(**settings))


def valid_text(text: str) -> str:
    """Returns the text, unless it has half of a character, as JSON can. No tokenizer takes that."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"character {error.start + 1} is not valid Unicode") from error
    return text


def is_prompt(value: object) -> bool:
    """Returns whether the value is one prompt, as opposed to a list of them or anything else."""
    if isinstance(value, str | Audio | Window) or _is_sound(value):
        return True
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(map(is_whole, value)) or all(isinstance(one, Mapping) for one in value)


def _is_sound(value: object) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 1 and value.dtype.kind == "f"
    return isinstance(value, os.PathLike | io.BufferedIOBase | io.RawIOBase)


def _plain_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, Audio | Window):
        return prompt
    if _is_sound(prompt):
        return Audio(prompt)
    if isinstance(prompt, str):
        return str(prompt)
    items = prompt if isinstance(prompt, Sequence) else prompt.tolist()
    return plain_messages(items) if isinstance(items[0], Mapping) else list(map(int, items))


def iterable_of(values: Any, noun: str) -> Iterable[Any]:
    """Returns `values`, unless a loop over it would not give its items in order."""
    if isinstance(values, Table | Mapping):
        raise InputError(
            f"a loop over a {type(values).__name__} gives its column names; pass the column that "
            f"holds the {noun}"
        )
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise InputError(f"the {noun} must be a list, not a {type(values).__name__}")
    return values


def as_requests(prompts: Iterable[Prompt | Request], settings: Settings) -> list[Request]:
    """Gives each bare prompt the `settings`, with the seed for its place so that copies differ."""
    return [
        prompt
        if isinstance(prompt, Request)
        else Request(prompt, settings.replace(seed=seed_at(settings.seed, place)))
        for place, prompt in enumerate(iterable_of(prompts, "prompts"))
    ]


def seeded(requests: Sequence[Request], seed: int) -> list[Request]:
    """Gives each request that has no seed the one for its place, so that a run can be repeated."""
    return [
        one.replace(seed=seed_at(seed, place)) if one.settings.seed is None else one
        for place, one in enumerate(requests)
    ]
