"""Finds the prompt in a file's row, in our own format or in one that data sets often have."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from specjax.errors import InputError
from specjax.tasks.row_settings import from_cell, row_settings
from specjax.tasks.table_file import field_name

# In order of preference for a table's header. After our own come Spec-Bench's and MT-Bench's,
# ShareGPT's, Alpaca's and Dolly's, and a speech model's.
OWN_FIELDS = ("prompt", "source", "prompt_tokens", "messages")
PROMPT_FIELDS = (*OWN_FIELDS, "turns", "conversations", "instruction", "audio")
_TEXT_FIELDS = ("prompt", "source", "instruction", "audio")
_ALPACA_INPUTS, _ALPACA_ANSWERS = ("input", "context"), ("output", "response")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_BODY_ONLY = ("model", "stream", "stream_options", "store", "user", "metadata")  # They say nothing.


@dataclasses.dataclass(frozen=True)
class Row:
    """What a row says.

    Attributes:
        prompt: Text, token ids or messages.
        settings: The fields of `Settings` that it gives.
        id: Its id, if it has one.
        answer: The right answer, if it has one apart from its messages.
        is_dialogue: Whether its format is one of whole dialogues, whose last message is the answer.
        is_audio: Whether the prompt is the path of an audio file.
    """

    prompt: Any
    settings: dict[str, Any]
    id: object
    answer: object
    is_dialogue: bool
    is_audio: bool


def read_row(fields: Mapping[str, Any], from_table: bool) -> Row:
    """Reads a row's fields, which are still text if they come `from_table`."""
    if isinstance(fields.get("body"), Mapping) and fields.keys().isdisjoint(PROMPT_FIELDS):
        fields = _from_batch(fields)
    name = _prompt_field(fields)
    prompt, answer = fields[name], fields.get("target")
    if name == "audio":  # The datasets library writes an object with a path.
        prompt = prompt.get("path") if isinstance(prompt, Mapping) else prompt
        answer = _first(fields, "target", "text")
    if from_table and name not in _TEXT_FIELDS:
        prompt = from_cell(name, prompt, list)
    kinds = str | list if name == "prompt" else str if name in _TEXT_FIELDS else list
    if not isinstance(prompt, kinds):
        raise InputError(f"{name} must be {'text' if name in _TEXT_FIELDS else 'a list'}")
    if name == "turns":  # A later turn would need the model's answer to the first.
        prompt = prompt[0] if prompt else ""
    elif name == "instruction":
        prompt = _from_alpaca(str(prompt), fields, from_table)
        answer = _first(fields, "target", *_ALPACA_ANSWERS)
    elif isinstance(prompt, list):
        prompt = list(map(_plain_message, prompt))
    row_id = _first(fields, "id", "custom_id", "question_id")
    settings = row_settings(fields, from_table, for_speech=name == "audio")
    return Row(prompt, settings, row_id, answer, name == "conversations", name == "audio")


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _prompt_field(fields: Mapping[str, Any]) -> str:
    named = [name for name in PROMPT_FIELDS if name in fields]
    if named == ["source", "audio"]:  # There it names the corpus.
        named = ["audio"]
    elif len(named) > 1:  # A data set of text may name its recordings too.
        named = [name for name in named if name != "audio"]
    counts_turns = "source" in named and str(fields.get("turns")).isdecimal()
    if counts_turns or any(name in OWN_FIELDS and name != "source" for name in named):
        named = [name for name in named if name in OWN_FIELDS]
    # Beside a prompt, `source` usually names where the row came from. Beside a bare instruction it
    # may as well be the text that the instruction is about.
    is_unclear = "instruction" in named and fields.keys().isdisjoint(_ALPACA_INPUTS)
    if len(named) > 1 and "source" in named and not is_unclear:
        named.remove("source")
    given = [name for name in named if fields[name] is not None]
    if named and not given:
        raise InputError(f"its {named[0]} is empty")
    if len(given) != 1:
        has = ", ".join(given or fields) or "nothing"
        raise InputError(f"a row needs exactly one of {', '.join(PROMPT_FIELDS)}; it has {has}")
    return given[0]


def _from_batch(row: Mapping[str, Any]) -> dict[str, Any]:
    """Unwraps a row of OpenAI's batch API, all of whose body but the prompt is settings."""
    body = {field_name(name): value for name, value in row["body"].items()}
    prompt: dict[str, Any] = {
        name: body.pop(name) for name in ("prompt", "messages") if name in body
    }
    settings = {name: value for name, value in body.items() if name not in _BODY_ONLY}
    return {**row, **prompt, "settings": settings}


def _from_alpaca(instruction: str, fields: Mapping[str, Any], from_table: bool) -> object:
    parts = [instruction, *(fields.get(name) for name in _ALPACA_INPUTS)]
    text = "\n\n".join(str(part) for part in parts if part not in (None, ""))
    history = fields.get("history")
    history = from_cell("history", history, list) if from_table and history else history
    if not history:
        return text
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise InputError("history must be a list of [instruction, answer] pairs")
    turns = [*(turn for pair in history for turn in pair), text]
    return [{"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(turns)]


def _plain_message(message: object) -> object:
    """Puts a message's names and role in lower case, and translates ShareGPT's."""
    if not isinstance(message, dict):
        return message
    message = {str(name).lower(): value for name, value in message.items()}
    is_sharegpt = "from" in message and "role" not in message
    if is_sharegpt:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    if isinstance(role := message.get("role"), str):  # A template would print "User" as it is.
        role = role.strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role) if is_sharegpt else role
    return message
