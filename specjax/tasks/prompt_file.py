"""Turns the rows of a user's file into requests."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specjax.audio import Audio
from specjax.audio.source import located
from specjax.engine import Request
from specjax.engine.seeds import seed_at
from specjax.errors import InputError
from specjax.options.fields import is_whole
from specjax.settings import Settings
from specjax.tasks.records import Record, read_records
from specjax.tasks.row_formats import PROMPT_FIELDS, read_row
from specjax.tasks.row_settings import from_json
from specjax.tasks.text_file import TextFile


class Entry(NamedTuple):
    """A row of a file.

    Attributes:
        request: What it asks for.
        reference: Its right answer, or None.
        settings: The fields of `Settings` that it gives itself.
        record: All of its fields.
    """

    request: Request
    reference: Any
    settings: dict[str, Any]
    record: Record


class PromptFile:
    """The requests in a file. Each loop over it reads them again, so a long file needs no memory.

    Args:
        path: The file, or "-" for standard input.
        settings: What a row has unless it says otherwise. The seed is mixed with the row's place.
        has_answers: Whether an assistant's message that ends a chat is the row's reference.

    Raises:
        InputError: If any row is bad. Every row is checked here.
    """

    def __init__(self, path: str | Path, settings: Settings, has_answers: bool = False) -> None:
        self._file, self._settings, self._has_answers = TextFile(path), settings, has_answers
        self._folder = os.path.dirname(os.path.expanduser(path))
        self._count = sum(1 for _ in self.entries())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return (entry.request for entry in self.entries())

    def entries(self) -> Iterator[Entry]:
        """Yields the rows. The message of an error starts with its row's file and line."""
        for place, record in enumerate(read_records(self._file, PROMPT_FIELDS)):
            try:
                yield self._entry(record, place)
            except InputError as error:
                raise InputError(f"{record.origin}: {error}") from error

    def _entry(self, record: Record, place: int) -> Entry:
        row = read_row(record.fields, record.from_table)
        row_id, reference = place if row.id is None else from_json(row.id), row.answer
        if not (isinstance(row_id, str) or is_whole(row_id)):
            raise InputError(f"id must be text or a whole number, not {row_id!r}")
        seed = seed_at(self._settings.seed, place)
        settings = self._settings.replace(**{"seed": seed, **row.settings})
        source = Audio(located(row.prompt, self._folder)) if row.is_audio else row.prompt
        request = Request(source, settings, row_id, origin=record.origin, folder=self._folder)
        prompt: Any = request.prompt
        is_chat = isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[-1], dict)
        may_answer = (self._has_answers or row.is_dialogue) and not settings.continue_final_message
        if is_chat and may_answer and prompt[-1]["role"] == "assistant":
            request = dataclasses.replace(request, prompt=prompt[:-1])
            # An answer that calls tools is more than its text. It is refused if it is needed.
            answer = prompt[-1] if prompt[-1].get("tool_calls") else prompt[-1]["content"]
            reference = answer if reference is None else reference
        return Entry(request, reference, row.settings, record)


def read_requests(path: str | Path, settings: Settings) -> list[Request]:
    """Returns all the requests of a `PromptFile`."""
    return list(PromptFile(path, settings))


def read_with_references(path: str | Path, settings: Settings) -> tuple[list[Request], list[Any]]:
    """Reads a file of training examples. The arguments are those of `PromptFile`.

    Returns:
        The requests, and the reference answer for each: the row's field `target`, or else the
        assistant's message that ends its chat, or else None. That message is not in the request.
    """
    entries = list(PromptFile(path, settings, has_answers=True).entries())
    return [one.request for one in entries], [one.reference for one in entries]
