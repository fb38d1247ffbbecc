"""Reads JSON Lines, a JSON array, CSV, TSV or plain text as records, however it was saved."""

import codecs
import csv
import dataclasses
import io
import json
import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.errors import InputError

logger = logging.getLogger(__name__)

_MARKS = (  # UTF-32's mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_HEADER_SEARCH_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Record:
    place: str  # The file and line, for messages.
    fields: dict[str, Any]  # By names in lower case.
    typed: bool  # False in a table, whose cells are all text.


def read_records(path: str | Path, key_fields: Collection[str]) -> list[Record]:
    """A table's header is the first row with one of `key_fields`; a line of text is the first."""
    name = "standard input" if str(path) == "-" else str(path)
    text = _read_text(path, name)
    suffix = Path(path).suffix.lower()
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text) and suffix != ".txt"
    if suffix in (".csv", ".tsv"):
        records = _table(text, name, key_fields, "\t,;" if suffix == ".tsv" else ",;\t")
    elif suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        records = _json(text, name)
    else:
        field = next(iter(key_fields))
        records = (Record(place, {field: line}, True) for place, line in _lines(text, name))
    if not (result := list(records)):
        raise InputError(f"{name} has no rows")
    return result


def _read_text(path: str | Path, name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        text = data.decode("cp1252", errors="replace")
        # Any good UTF-8 character means a damaged UTF-8 file, not a Windows one.
        if encoding != "utf-8" or "\ufffd" in text or not data.decode(errors="ignore").isascii():
            raise InputError(f"{name}, line {line}: not valid text; save it as UTF-8") from error
        logger.warning("%s is not UTF-8 (line %d); reading it as Windows-1252", name, line)
    if "\0" in text:
        raise InputError(f"{name} is not a text file; save it as UTF-8 JSON Lines, CSV or text")
    return re.sub(r"\r+\n|\r", "\n", text)


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Not `splitlines`, which also breaks at characters that may be part of a prompt."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{name}, line {number}", line


def _field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _fields(place: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if _field_name(name) in fields:
            raise InputError(f"{place}: {name!r} is given twice")
        fields[_field_name(name)] = value
    return fields


def _json(text: str, name: str) -> Iterator[Record]:
    def parse(place: str, source: str) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            line = f", line {error.lineno}" if source is text else ""
            raise InputError(
                f"{place}{line}: not valid JSON ({error.msg}, column {error.colno})"
            ) from error

    if text.lstrip().startswith("[") or re.match(r"\s*\{\s*\n", text):
        whole = parse(name, text)
        listed = whole if isinstance(whole, list) else [whole]
        items = [(f"{name}, item {number}", item) for number, item in enumerate(listed, 1)]
    else:
        items = [(place, parse(place, line)) for place, line in _lines(text, name)]
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f'{place}: a row must be an object, such as {{"prompt": "..."}}')
        yield Record(place, _fields(place, item.items()), True)


def _rows(text: str, name: str, delimiter: str, skip: int = 0) -> list[tuple[str, list[str]]]:
    """Rows that are not blank. Tab-separated files are often written with no quoting at all."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        lines = list(io.StringIO(text))[skip:]
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
        rows, line = [], skip + 1
        try:
            for cells in reader:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise InputError(
                        f"{name}, line {line}: a quotation runs over tabs and lines, so this may "
                        "be one row or several; save the file as JSON Lines or CSV"
                    )
                if any(cell.strip() for cell in cells):
                    rows.append((f"{name}, line {line}", cells))
                line = skip + reader.line_num + 1
        except csv.Error as error:
            if delimiter != "\t":
                raise InputError(f"{name}, line {line}: bad quoting ({error})") from error
        else:
            break
    return rows


def _table(text: str, name: str, key_fields: Collection[str], delimiters: str) -> Iterator[Record]:
    headers = (
        (number, delimiter)
        for number, line in enumerate(text.split("\n", _HEADER_SEARCH_ROWS)[:_HEADER_SEARCH_ROWS])
        for delimiter in delimiters
        if any(_field_name(cell.strip(' "')) in key_fields for cell in line.split(delimiter))
    )
    if (found := next(headers, None)) is None:
        raise InputError(f"{name} has no header row with a column {' or '.join(key_fields)}")
    skip, delimiter = found
    (_, header), *rows = _rows(text, name, delimiter, skip)
    for place, cells in rows:
        pairs = list(zip(header + [""] * len(cells), cells, strict=False))
        if any(cell.strip() for _, cell in pairs[len(header) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under {len(header)} columns; "
                f"put quotes around text that holds {delimiter!r}"
            )
        yield Record(place, _fields(place, ((n, c) for n, c in pairs if n.strip() and c)), False)
