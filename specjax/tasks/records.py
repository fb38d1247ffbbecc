"""Reads JSON Lines, a JSON array, CSV, TSV or plain text as records, however it was saved."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.errors import InputError
from specjax.tasks.table_file import field_name, starts_with_a_header, table_rows
from specjax.tasks.text_file import TextFile

_NEXT_VALUE = re.compile(r"[^\s,]")


@dataclasses.dataclass(frozen=True)
class Record:
    place: str  # The file and line, for messages.
    fields: dict[str, Any]  # By names in lower case.
    typed: bool  # False in a table, whose cells are all text.


def read_records(path: str | Path, key_fields: Collection[str]) -> list[Record]:
    return list(each_record(TextFile(path), key_fields))


def each_record(file: TextFile, key_fields: Collection[str]) -> Iterator[Record]:
    """A table's header is the first row with one of `key_fields`; a line of text is the first.

    Only a JSON array is held in memory whole.
    """
    start, field = file.start(), next(iter(key_fields))
    looks_like_json = re.match(r'\s*(\[|\{|\[\s*\{)\s*"', start) and file.suffix != ".txt"
    named_a_table = file.suffix in (".csv", ".tsv")
    if file.suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json and not named_a_table):
        whole = re.match(r"\s*(\[|\{\s*[\r\n])", start)
        items = _json_values(file) if whole else _json_lines(file)
        records = (_json_record(place, item, field) for place, item in items)
    elif named_a_table or starts_with_a_header(file, key_fields):
        rows = table_rows(file, key_fields, "\t,;" if file.suffix == ".tsv" else ",;\t")
        records = (Record(place, _fields(place, cells), False) for place, cells in rows)
    else:
        records = (
            Record(f"{file.name}, line {n}", {field: line}, True) for n, line in _lines(file)
        )
    if (first := next(records, None)) is None:
        raise InputError(f"{file.name} has no rows")
    return itertools.chain([first], records)


def _lines(file: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _fields(place: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if field_name(name) in fields:
            raise InputError(f"{place}: {name!r} is given twice")
        fields[field_name(name)] = value
    return fields


@contextlib.contextmanager
def _parsing_json(name: str, first_line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON ({error.msg}, column {error.colno})") from error
    except (ValueError, RecursionError) as error:  # A vast number, or endless nesting.
        raise InputError(f"{name}, line {first_line}: unreadable JSON ({error})") from error


def _json_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in _lines(file):
        with _parsing_json(file.name, number):
            item = json.loads(line)
        yield f"{file.name}, line {number}", item


def _json_values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """The items of an array, or indented objects one after another."""
    text, decoder, at = file.whole(), json.JSONDecoder(), 0
    if text.lstrip().startswith("["):
        with _parsing_json(file.name, 1):
            json.loads(text)  # It checks the commas. The items are read again for their lines.
        at, text = text.index("[") + 1, text[: text.rindex("]")]
    line, counted = 1, 0
    for number in itertools.count(1):
        if (found := _NEXT_VALUE.search(text, at)) is None:
            return
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        with _parsing_json(file.name, 1):
            item, at = decoder.raw_decode(text, found.start())
        yield f"{file.name}, line {line} (item {number})", item


def _json_record(place: str, item: Any, text_field: str) -> Record:
    if not isinstance(item, dict | str):
        raise InputError(f'{place}: a row must be text, or an object such as {{"prompt": "..."}}')
    pairs = [(text_field, item)] if isinstance(item, str) else item.items()
    return Record(place, _fields(place, pairs), True)
