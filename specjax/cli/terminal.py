"""Printing. Text from users and models is never read as markup or sent as control codes."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from specjax.escapes import printable


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.title()}: "
        print(prefix + printable(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def showing_notes(detailed: str = "specjax") -> Iterator[None]:
    """Warnings on standard error, and also the progress of the logger `detailed`."""
    logger, handler = logging.getLogger("specjax"), _NoteHandler()
    logger.addHandler(handler)
    logging.getLogger(detailed).setLevel(logging.INFO)
    logger.propagate = False  # Orbax gives the root logger a handler, which would repeat each note.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=dataclasses.asdict), flush=True)


def print_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(header or ()), show_header=header is not None, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    out = console()
    if not out.is_terminal:  # A pipe or a file gets each row on one line.
        out.width = 10_000
    out.print(table)
