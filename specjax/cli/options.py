"""The arguments that several commands share, and the flags that come from the declared options."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, BadParameter, Option
from typer.models import OptionInfo

from specjax.errors import InputError
from specjax.options.fields import SWITCH, OptionSet
from specjax.options.loading import LoadOptions
from specjax.options.setting_kinds import name_and_value
from specjax.settings import Settings

if TYPE_CHECKING:
    from specjax.engine import Engine, Request
    from specjax.tasks.prompt_file import PromptFile

logger = logging.getLogger(__name__)

Target = Annotated[
    str, Option(metavar="NAME", help="The target: a hub name, a folder or random:SHAPE[:SEED].")
]
Draft = Annotated[
    str,
    Option(
        metavar="SPEC",
        help="none, a smaller model, a trained folder, lookup, suffix, recycle, self, "
        "skip[:LAYERS], lookup+MODEL or package.module:factory.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Profile = Annotated[
    Path | None, Option(metavar="DIR", help="Write a JAX profiler trace to this folder.")
]


def _parsed(
    parse: Callable[[str], object], metavar: str, expected: str, *names: str, help: str
) -> OptionInfo:
    """A flag whose error names the bad value, which Typer's own does not."""

    def parser(text: str) -> object:
        try:
            return parse(text)
        except InputError as error:
            raise BadParameter(str(error)) from None
        except ValueError:
            raise BadParameter(f"it must be {expected}, not {text!r}") from None

    return Option(*names, parser=parser, metavar=metavar, help=help)


whole = functools.partial(_parsed, int, "N", "a whole number")
real = functools.partial(_parsed, float, "X", "a number")
keyword = functools.partial(_parsed, name_and_value, "NAME=VALUE", "written like rank=8")


def _flag(field: dataclasses.Field) -> OptionInfo:
    kind, help = field.metadata["kind"], field.metadata["help"]
    name = field.metadata["flag"] or f"--{field.name.replace('_', '-')}"
    if kind is SWITCH:
        return Option(name, help=help)
    # Reading a file of prompts needs layers above the one that declares the option.
    parse = _read_texts if field.name == "draft_vocab_texts" else kind.parse
    help += " Repeatable." * kind.repeatable
    return _parsed(parse, kind.metavar, kind.expected, name, help=help)


def _parameters(options: OptionSet) -> Iterator[inspect.Parameter]:
    """A Typer parameter for each option. One that has no simple default gets None."""
    for name, field in options.fields.items():
        kind, default = field.metadata["kind"], options.defaults[name]
        typed = bool if kind is SWITCH else list[str] if kind.repeatable else str
        yield inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default if isinstance(default, str | int | float) else None,
            annotation=Annotated[typed, _flag(field)],
        )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each group of options among a command's parameters as separate flags.

    A group is either a parameter annotated with `Annotated[Group, OptionSet(Group, ...)]`, or a
    plain dataclass whose fields are annotated for Typer. The command is called with each group
    built, and so checked, before it imports JAX.
    """
    groups: dict[str, tuple[list[str], Callable[..., object]]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        group: Any = (parameter.annotation, *get_args(parameter.annotation))[-1]
        if isinstance(group, OptionSet):
            own = list(_parameters(group))
            groups[name] = list(group.fields), functools.partial(_build, group)
        elif isinstance(group, type) and dataclasses.is_dataclass(group):
            own = list(inspect.signature(group).parameters.values())
            groups[name] = [one.name for one in own], group
        else:
            own = [parameter]
        parameters += (one.replace(kind=one.KEYWORD_ONLY) for one in own)

    @functools.wraps(command)
    def expanded(**values: object) -> None:
        built = {
            name: build(**{field: values.pop(field) for field in fields})
            for name, (fields, build) in groups.items()
        }
        command(**built, **values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {one.name: one.annotation for one in parameters}
    return expanded


def _build(options: OptionSet, **values: object) -> object:
    return options.build({name: value for name, value in values.items() if value is not None})


@dataclasses.dataclass
class Pair:
    """The target and its draft."""

    target: Target
    draft: Draft = "none"

    def load(self, options: LoadOptions) -> "Engine":
        from specjax.factory import load

        return load(**vars(self), **vars(options))


@dataclasses.dataclass
class PromptOptions:
    """The prompts, which are given either as arguments or in a file."""

    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", show_default=False)] = None
    input: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Read prompts from JSON Lines, CSV, TSV or text; - is standard input.",
        ),
    ] = None

    def requests(self, settings: Settings) -> "list[Request]":
        return list(self.unread(settings))

    def unread(self, settings: Settings) -> "list[Request] | PromptFile":
        """Checks the requests without keeping them in memory. Each loop reads the file again."""
        from specjax.engine.request import as_requests
        from specjax.tasks.prompt_file import PromptFile

        if self.input is None:
            return as_requests(self.prompts or [], settings)
        if self.prompts:
            raise InputError("give prompts or --input, not both")
        return PromptFile(self.input, settings)


def _read_texts(file: str) -> list[str]:
    from specjax.tasks.prompt_file import read_requests

    prompts = [request.prompt for request in read_requests(file, Settings())]
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise InputError(
            f"{file} holds token ids, messages or audio, and tokens are counted only in text"
        )
    return texts


@contextlib.contextmanager
def profiling(folder: Path | None) -> Iterator[None]:
    """Writes a JAX profiler trace of the block to `folder`, if one is given."""
    if folder is None:
        yield
        return
    import jax

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write a profile to {folder}: {error.strerror}") from error
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's calls would swamp the trace.
    with jax.profiler.trace(folder, profiler_options=options):
        yield
    logger.info("The trace is in %s", folder)
