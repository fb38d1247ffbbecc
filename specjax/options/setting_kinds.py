"""The kinds of value that a request's settings take, beyond plain numbers and switches."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from specjax.options.fields import Kind, is_list_of, is_number, optional, whole

MAX_LISTED = 10_000  # The most tokens, or sequences of them, in one setting.
MAX_NGRAM = 32
MAX_GRAMMAR = 100_000  # In bytes of JSON.

_is_id = whole(0).accepts


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _ids(ids: Any) -> tuple[int, ...]:
    return (int(ids),) if _is_id(ids) else tuple(map(int, ids))


def _is_ngram(ids: Any) -> bool:
    return is_list_of(_is_id, ids) and 0 < len(ids) <= MAX_NGRAM


def _is_short_list(accepts: Callable[[Any], bool], values: Any) -> bool:
    return is_list_of(accepts, values) and len(values) <= MAX_LISTED


def pairs_of(bias: Any) -> list[tuple[Any, Any]]:
    """Takes a mapping, whose ids are text if it comes from JSON, or a list of pairs."""
    pairs = bias.items() if isinstance(bias, Mapping) else bias
    return [(int(t) if isinstance(t, str) and t.isdecimal() else t, value) for t, value in pairs]


def _is_biased_ngram(pair: tuple[Any, Any]) -> bool:
    return _is_ngram(pair[0]) and is_number(pair[1]) and -math.inf <= pair[1] <= 1e6


def _json(expected: str, accepts: Callable[[Any], bool]) -> Kind:
    """A value that is kept as JSON text, so that settings stay hashable."""

    def parsed(value: Any) -> Any:
        return json.loads(value if isinstance(value, str) else json.dumps(value))

    def store(value: Any) -> str | None:
        return json.dumps(parsed(value)) if parsed(value) else None

    return optional(Kind(expected, lambda value: accepts(parsed(value)), str, "JSON", store))


STOP = Kind(
    "a non-empty text or a list of them",
    lambda stop: _is_text(stop) or is_list_of(_is_text, stop),
    metavar="TEXT",
    store=lambda stop: (stop,) if isinstance(stop, str) else tuple(map(str, stop)),
    repeatable=True,
)
END_TOKENS = optional(
    Kind(
        "a list of token ids",
        lambda ids: _is_id(ids) or _is_short_list(_is_id, ids),
        int,
        "ID",
        store=_ids,
        repeatable=True,
    )
)
TOKENS = optional(
    Kind(f"an id or a list of up to {MAX_LISTED}", END_TOKENS.accepts, json.loads, "JSON", _ids)
)
NGRAMS = optional(
    Kind(
        f"a list of up to {MAX_LISTED} lists, each of 1 to {MAX_NGRAM} token ids",
        lambda ngrams: _is_short_list(_is_ngram, ngrams),
        json.loads,
        "JSON",
        store=lambda ngrams: tuple(map(_ids, ngrams)),
    )
)
BIASED_NGRAMS = optional(
    Kind(
        f"a list of up to {MAX_LISTED} pairs such as [[7, 42], -5], with 1 to {MAX_NGRAM} ids each",
        lambda bias: _is_short_list(_is_biased_ngram, pairs_of(bias)),
        json.loads,
        "JSON",
        store=lambda bias: tuple(
            {_ids(ids): float(value) for ids, value in pairs_of(bias)}.items()
        ),
    )
)
NGRAM_SIZE = optional(whole(0, MAX_NGRAM))
TEXT = optional(
    Kind("text", lambda text: isinstance(text, str), str, "TEXT", lambda text: str(text) or None)
)
TOOLS = _json("a list of JSON schemas", lambda tools: is_list_of(dict.__instancecheck__, tools))
VARIABLES = _json("a mapping that JSON can hold", dict.__instancecheck__)


def name_and_value(text: str) -> tuple[str, Any]:
    """Reads NAME=VALUE. The value is read as JSON, or else kept as text."""
    name, has_value, value = text.partition("=")
    if not (has_value and name):
        raise ValueError(text)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _keywords(value: Any) -> Any:
    """Takes a mapping, its JSON, or the pairs that a repeated flag gives."""
    return dict(value) if isinstance(value, list | tuple) else value


KEYWORDS = Kind(
    "a mapping that JSON can hold, or as a flag NAME=VALUE",
    lambda value: VARIABLES.accepts(_keywords(value)),
    lambda text: text if text.startswith("{") else name_and_value(text),
    "NAME=VALUE",
    lambda value: VARIABLES.store(_keywords(value)),
    repeatable=True,
)


def _structure(value: Any) -> Any:
    """Takes a mapping, its JSON, or KIND=VALUE. A schema may itself be JSON text, as in vLLM."""
    if isinstance(value, str):
        kind, _, text = value.partition("=")
        if kind not in ("json", "regex", "choice", "grammar"):
            return _structure(dict(json.loads(value)))
        value = {kind: json.loads(text) if kind == "choice" else text}
    value = dict(value)
    return value | {"json": json.loads(value["json"])} if _is_text(value.get("json")) else value


def _is_structure(value: Any) -> bool:
    accepts = {
        "json": dict.__instancecheck__,
        "regex": _is_text,
        "choice": lambda texts: is_list_of(_is_text, texts) and len(texts) > 0,
        "grammar": _is_text,
    }
    [(kind, given)] = _structure(value).items()
    size = len(json.dumps(given, ensure_ascii=False, allow_nan=False).encode())
    return kind in accepts and accepts[kind](given) and size <= MAX_GRAMMAR


STRUCTURE = optional(
    Kind(
        "one of json (a schema), regex, choice (a list of texts) or grammar, in up to "
        f'{MAX_GRAMMAR} bytes: as {{"regex": "[0-9]+"}} or regex=[0-9]+',
        _is_structure,
        metavar="KIND=VALUE",
        store=lambda value: json.dumps(_structure(value)),
    )
)
