"""How an option is declared: as a dataclass field that carries its check, help and flag."""

import contextlib
import dataclasses
import difflib
import inspect
import numbers
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from specjax.errors import InputError
from specjax.options.foreign import advice_for

Value = TypeVar("Value")
Group = TypeVar("Group", bound="Options")
Function = TypeVar("Function", bound=Callable[..., object])

MAX_INT32 = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Kind:
    """The values that an option takes, and how one is written on the command line.

    Attributes:
        expected: Completes the message "NAME must be ...".
        accepts: Whether a value is valid.
        parse: Turns a flag's text into a value. It raises `ValueError` if it cannot.
        metavar: Stands for the value in `--help`.
        store: Turns a valid value into the hashable form that is kept. It must accept its own
            result, and so must `accepts`, since a copy of the options is checked again.
        repeatable: The value is a list, and each use of the flag gives one item of it.
    """

    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], object] = str
    metavar: str = "NAME"
    store: Callable[[Any], object] = lambda value: value
    repeatable: bool = False

    def checked(self, name: str, value: object) -> object:
        """Returns `value` as it is stored, or raises an `InputError` that calls it `name`."""
        value = plain(value)
        # As from comparing a whole array, or from JSON that is nested too deeply.
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if self.accepts(value):
                return self.store(value)
        raise InputError(f"{name} must be {self.expected}, not {reprlib.repr(value)}")

    def parsed(self, name: str, text: str) -> object:
        """Returns the value that `text` spells, or raises an `InputError` that calls it `name`."""
        try:
            return self.parse(text)
        except ValueError:
            raise InputError(f"{name} must be {self.expected}, not {text!r}") from None


def plain(value: Value) -> Value:
    """Returns a NumPy scalar as Python's own, which JSON can hold and which never overflows."""
    numpy = sys.modules.get("numpy")  # Importing it would slow `--help` down.
    return value.item() if numpy and isinstance(value, numpy.generic) else value


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@runtime_checkable
class Table(Protocol):
    """A data frame, a loop over which gives its columns and not its rows."""

    columns: Any


def is_list_of(accepts: Callable[[Any], object], value: object) -> bool:
    if isinstance(value, str | bytes | Mapping | Table):
        return False
    return isinstance(value, Collection) and all(map(accepts, value))


def whole(low: int, high: int = MAX_INT32) -> Kind:
    expected = f"a whole number from {low} to {high}"
    return Kind(expected, lambda value: is_whole(value) and low <= value <= high, int, "N")


def number(low: float, high: float) -> Kind:
    span = f"above 0 and at most {high:g}" if low > 0 else f"from {low:g} to {high:g}"
    return Kind(f"a number {span}", lambda x: is_number(x) and low <= x <= high, float, "X")


def one_of(*names: str) -> Kind:
    expected = f"{', '.join(names[:-1])} or {names[-1]}"
    return Kind(expected, lambda value: value in names, metavar="|".join(names))


def optional(kind: Kind) -> Kind:
    """Also takes None, which leaves the option unset."""
    return dataclasses.replace(
        kind,
        accepts=lambda value: value is None or kind.accepts(value),
        store=lambda value: None if value is None else kind.store(value),
    )


SWITCH = Kind("True or False", lambda value: isinstance(value, bool))


def check_whole(name: str, value: Any, low: int, high: int) -> int:
    """Returns `value` as an int, or raises an `InputError` if it is not one within the bounds."""
    whole(low, high).checked(name, value)
    return int(value)


def option(default: Value, kind: Kind, help: str, flag: str | None = None) -> Value:
    """Declares a field of an `Options` dataclass.

    Args:
        default: The value when none is given.
        kind: The values that it takes, and how its flag is parsed.
        help: A sentence or two, for `--help` and for docstrings.
        flag: Its flag, if that is not the field's name with dashes.

    Returns:
        The dataclass field.
    """
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "flag": flag})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base of a dataclass that checks each of its `option` fields when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = vars(self)[field.name]
            if value is not field.default and (kind := field.metadata.get("kind")):
                object.__setattr__(self, field.name, kind.checked(field.name, value))


def refuse_unknown(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raises an `InputError`, which suggests a spelling, if one of `names` is not `known`."""
    for name in names:
        if name not in known:
            if advice := advice_for(name):
                raise InputError(f"unknown {noun} {name!r}; {advice}")
            near = "".join(
                f"; did you mean {x}?" for x in difflib.get_close_matches(name, known, 1)
            )
            raise InputError(
                f"unknown {noun} {name!r}{near or '.'} The {noun}s are {', '.join(known)}."
            )


class OptionSet(Generic[Group]):
    """The options of a dataclass that one function, command or part of a config takes.

    Attributes:
        fields: The dataclass's fields that are taken, by name.
        defaults: The default of each, by name.
    """

    def __init__(
        self,
        group: type[Group],
        *,
        only: Collection[str] | None = None,
        without: Collection[str] = (),
        **defaults: object,
    ) -> None:
        """Takes all fields, or `only` some, or all `without` some. `defaults` replace their own."""
        self._group = group
        self.fields = {
            field.name: field
            for field in dataclasses.fields(group)
            if (only is None or field.name in only) and field.name not in without
        }
        self.defaults = {name: field.default for name, field in self.fields.items()} | defaults

    def build(self, keywords: Mapping[str, object]) -> Group:
        """Makes the dataclass. A keyword that is not in this set is an `InputError`."""
        refuse_unknown("option", keywords, self.fields)
        return self._group(**self.defaults | dict(keywords))

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the items of `values` that belong to this set."""
        return {name: values[name] for name in self.fields if name in values}

    def document(self, function: Function) -> Function:
        """Decorates a function that takes these options as `**options`, to show them by name.

        They are added to its signature, and to its docstring in place of the line `**options`.
        """
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        added = [
            rest.replace(
                name=name,
                kind=rest.KEYWORD_ONLY,
                default=self.defaults[name],
                annotation=field.type,
            )
            for name, field in self.fields.items()
        ]
        others = [] if rest.name == "options" else [rest]
        function.__signature__ = signature.replace(parameters=[*named, *added, *others])  # type: ignore[attr-defined]
        lines = (f"    {name}: {field.metadata['help']}\n" for name, field in self.fields.items())
        function.__doc__ = (inspect.getdoc(function) or "").replace(
            "    **options\n", "".join(lines)
        )
        return function
