"""`specjax COMMAND`. Results go to standard output, and notes to standard error."""

import gc
import importlib.metadata
import sys
from typing import Annotated

import typer

from specjax.cli.bench import bench
from specjax.cli.check import check
from specjax.cli.ending import ending_plainly
from specjax.cli.export import export
from specjax.cli.generate import generate
from specjax.cli.hosts import joining_cluster
from specjax.cli.options import expand_option_groups
from specjax.cli.plan import plan
from specjax.cli.run import run
from specjax.cli.serve import serve
from specjax.cli.sweep import sweep
from specjax.cli.terminal import showing_notes
from specjax.cli.train import train
from specjax.cli.tune import tune
from specjax.system import imports

app = typer.Typer(
    help="Exact speculative decoding in JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, serve, bench, check, tune, sweep, plan, train, export):
    app.command()(expand_option_groups(command))
app.command(context_settings={"ignore_unknown_options": True})(run)  # They override its config.


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specjax {importlib.metadata.version('specjax')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Takes the options that come before any command."""


def main(args: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # Imports and tracing make many small objects, and little garbage.
    with showing_notes(), ending_plainly(), joining_cluster():
        app(args, prog_name="specjax")


def program() -> None:
    """Runs the command in a process of its own, where no caller can have changed specjax's code."""
    if sys.argv[1:2] == ["generate"]:  # Other commands may run a config, or time the compiler.
        imports.vouch_for_process()
    main()
