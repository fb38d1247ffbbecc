"""Reads JSON Lines, a JSON array, CSV, TSV or plain text as records, however it was saved."""

import collections
import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.errors import InputError
from specjax.tasks.text_file import TextFile

_HEADER_SEARCH_ROWS = 20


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
    start = "".join(itertools.islice(filter(str.strip, file.lines()), 3))
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', start) and file.suffix != ".txt"
    if file.suffix in (".csv", ".tsv"):
        records = _table(file, key_fields, "\t,;" if file.suffix == ".tsv" else ",;\t")
    elif file.suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        records = _json(file, whole=bool(re.match(r"\s*(\[|\{\s*\n)", start)))
    else:
        field = next(iter(key_fields))
        records = (Record(place, {field: line}, True) for place, line in _lines(file))
    if (first := next(records, None)) is None:
        raise InputError(f"{file.name} has no rows")
    return itertools.chain([first], records)


def _lines(file: TextFile) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield f"{file.name}, line {number}", line.removesuffix("\n")


def _field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _fields(place: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if _field_name(name) in fields:
            raise InputError(f"{place}: {name!r} is given twice")
        fields[_field_name(name)] = value
    return fields


def _json(file: TextFile, whole: bool) -> Iterator[Record]:
    def parse(place: str, source: str) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            line = f", line {error.lineno}" if whole else ""
            raise InputError(
                f"{place}{line}: not valid JSON ({error.msg}, column {error.colno})"
            ) from error
        except (ValueError, RecursionError) as error:  # A vast number, or endless nesting.
            raise InputError(f"{place}: this JSON cannot be read ({error})") from error

    if whole:
        content = parse(file.name, "".join(file.lines()))
        listed = content if isinstance(content, list) else [content]
        items = ((f"{file.name}, item {number}", item) for number, item in enumerate(listed, 1))
    else:
        items = ((place, parse(place, line)) for place, line in _lines(file))
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f'{place}: a row must be an object, such as {{"prompt": "..."}}')
        yield Record(place, _fields(place, item.items()), True)


class _QuotingError(InputError):
    pass


def _rows(
    file: TextFile, delimiter: str, skip: int, quoting: Any
) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank."""
    csv.field_size_limit(2**31 - 1)
    lines, line = itertools.islice(file.lines(), skip, None), skip + 1
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise InputError(
                    f"{file.name}, line {line}: a quotation runs over tabs and lines, so this may "
                    "be one row or several; save the file as JSON Lines or CSV"
                )
            if any(cell.strip() for cell in cells):
                yield f"{file.name}, line {line}", cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise _QuotingError(f"{file.name}, line {line}: bad quoting ({error})") from error


def _quoting(file: TextFile, delimiter: str, skip: int) -> int:
    """Tab-separated files are often written with no quoting at all."""
    try:
        if delimiter == "\t":
            collections.deque(_rows(file, delimiter, skip, csv.QUOTE_MINIMAL), maxlen=0)
    except _QuotingError:
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _table(file: TextFile, key_fields: Collection[str], delimiters: str) -> Iterator[Record]:
    headers = (
        (number, delimiter)
        for number, line in enumerate(itertools.islice(file.lines(), _HEADER_SEARCH_ROWS))
        for delimiter in delimiters
        if any(_field_name(cell.strip(' "\n')) in key_fields for cell in line.split(delimiter))
    )
    if (found := next(headers, None)) is None:
        raise InputError(f"{file.name} has no header row with a column {' or '.join(key_fields)}")
    skip, delimiter = found
    rows = _rows(file, delimiter, skip, _quoting(file, delimiter, skip))
    _, header = next(rows)
    for place, cells in rows:
        pairs = list(zip(header + [""] * len(cells), cells, strict=False))
        if any(cell.strip() for _, cell in pairs[len(header) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under {len(header)} columns; "
                f"put quotes around text that holds {delimiter!r}"
            )
        yield Record(place, _fields(place, ((n, c) for n, c in pairs if n.strip() and c)), False)
