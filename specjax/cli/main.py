"""`specjax COMMAND`. Results go to standard output, and notes to standard error."""

import logging
import sys

import typer

from specjax import cluster
from specjax.cli.bench import bench
from specjax.cli.check import check
from specjax.cli.generate import generate
from specjax.cli.options import expand_option_groups
from specjax.cli.plan import plan
from specjax.cli.terminal import NoteHandler, printable
from specjax.cli.train import train
from specjax.cli.tune import tune
from specjax.errors import InputError

app = typer.Typer(
    help="Exact speculative decoding in JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench, check, tune, plan, train):
    app.command()(expand_option_groups(command))


def main(args: list[str] | None = None) -> None:
    logger, handler = logging.getLogger("specjax"), NoteHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Orbax gives the root logger a handler, which would repeat each note.
    try:
        with cluster.as_command():
            app(args, prog_name="specjax")
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
