"""Reads the rows of a CSV or TSV file, under a header that may follow a title."""

import collections
import csv
import dataclasses
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

from specjax.errors import InputError
from specjax.tasks.text_file import MAX_ROW_CHARACTERS, TextFile

logger = logging.getLogger(__name__)

_HEADER_SEARCH_ROWS = 20
_LATE_HEADER = (
    "%s, line %d looks like a header, but each line is read as a prompt; if it is a table, delete "
    "what is above that line, or name it .csv"
)


def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def starts_with_a_header(file: TextFile, key_fields: Collection[str]) -> bool:
    """For a pipe, or a file whose name does not say. In a `.txt`, a lone word is a prompt."""
    lines = enumerate(file.start().splitlines()[:_HEADER_SEARCH_ROWS], 1)
    for index, (number, line) in enumerate(one for one in lines if one[1].strip()):
        names = line.split("\t") if "\t" in line else re.split("[,;](?! )", line)
        if any(field_name(name.strip('"')) in key_fields for name in names):
            if index == 0 and (len(names) > 1 or file.suffix != ".txt"):
                return True
            if len(names) > 1:  # What is above it may be a title, or prompts.
                logger.warning(_LATE_HEADER, file.name, number)
                break
    return False


def table_rows(
    file: TextFile, key_fields: Collection[str], delimiters: str
) -> Iterator[tuple[str, list[tuple[str, str | None]]]]:
    """Each row's place, and its cells with their columns' names. An empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    table = _with_its_quoting(_find_table(file, key_fields, delimiters))
    rows = table.rows()
    _, header = next(rows)
    for place, cells in rows:
        if cells == header and len(header) > 1:  # Files were joined.
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under {len(header)} columns; "
                f"put quotes around text that holds {table.delimiter!r}"
            )
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        yield place, [(name, cell or None) for name, cell in pairs if name.strip()]


class _QuotingError(InputError):
    pass


@dataclasses.dataclass(frozen=True)
class _Table:
    file: TextFile
    title_lines: int
    delimiter: str
    spaced: bool  # The header has a space after each delimiter, so that is not the text's own.
    quoting: Any = csv.QUOTE_MINIMAL

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Those that are not blank, from the header on."""
        lines = itertools.islice(self.file.lines(), self.title_lines, None)
        dialect = {"delimiter": self.delimiter, "quoting": self.quoting, "strict": True}
        reader = csv.reader(lines, skipinitialspace=self.spaced, **dialect)
        place = self._place(0)
        try:
            for cells in reader:
                if self.delimiter == "\t" and any("\t" in one and "\n" in one for one in cells):
                    raise InputError(
                        f"{place}: a quotation runs over tabs and lines, so this may be one row "
                        "or several; save the file as JSON Lines or CSV"
                    )
                if any(cell.strip() for cell in cells):
                    yield place, cells
                place = self._place(reader.line_num)
        except csv.Error as error:
            raise _QuotingError(f"{place}: bad quoting ({error})") from error

    def _place(self, lines_read: int) -> str:
        return f"{self.file.name}, line {self.title_lines + lines_read + 1}"


def _find_table(file: TextFile, key_fields: Collection[str], delimiters: str) -> _Table:
    """The header is the first row with one of `key_fields`, which are in order of preference."""
    found = [
        ((rank, -len(names)), _Table(file, number, delimiter, _is_spaced(line, delimiter)))
        for number, line in enumerate(itertools.islice(file.lines(), _HEADER_SEARCH_ROWS))
        for delimiter in delimiters
        if (names := _names_in(line, delimiter))
        for rank, key in enumerate(key_fields)
        if key in names
    ]
    if not found:
        raise InputError(f"{file.name} has no header row with a column {' or '.join(key_fields)}")
    (_, first), (_, best) = found[0], min(found, key=lambda one: one[0])
    if best.title_lines != first.title_lines:  # Such as a title that gives the "Source".
        raise InputError(
            f"{file.name}, line {first.title_lines + 1}: either this or line "
            f"{best.title_lines + 1} could be the header; delete what is above the right one, or "
            "save the file as JSON Lines"
        )
    return best


def _names_in(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [field_name(cell) for cell in cells if cell.strip()]


def _is_spaced(header: str, delimiter: str) -> bool:
    return header.count(f"{delimiter} ") == header.count(delimiter) > 0


def _with_its_quoting(table: _Table) -> _Table:
    """Tab-separated files are often written with no quoting at all."""
    try:
        if table.delimiter == "\t":
            collections.deque(table.rows(), maxlen=0)
    except _QuotingError:
        return dataclasses.replace(table, quoting=csv.QUOTE_NONE)
    return table
