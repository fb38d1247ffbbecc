"""Finds the settings in a file's row. A field that is meant as one is either used or refused."""

import ast
import contextlib
import dataclasses
import difflib
import functools
import json
import re
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from specjax.errors import InputError
from specjax.options.foreign import SYNONYMS, UNSUPPORTED
from specjax.settings import FOR_SPEECH, Settings

_TYPES = {field.name: field.type for field in dataclasses.fields(Settings)}
_GROUPS = ("settings", "sampling_params", "generation_config", "generation_kwargs", "extra_body")
_MAYBE_GROUPS = ("parameters", "params", "options", "gen_kwargs")  # If they hold a setting.
# Without their underscores, so that topP and topp are top_p too.
_NAMES = {name.replace("_", ""): name for name in (*_TYPES, *SYNONYMS, *UNSUPPORTED, *_GROUPS)}
# Beside text, a column such as `language` or `task` is the user's own.
_SPEECH_NAMES = {name: _NAMES.pop(name) for name in (one.replace("_", "") for one in FOR_SPEECH)}
_TYPO_LIKENESS = 0.9  # One wrong letter, in all but the shortest names.


def row_settings(
    fields: Mapping[str, Any], from_table: bool = False, for_speech: bool = False
) -> dict[str, Any]:
    """Returns the fields of `Settings` that a row gives. `Settings` checks their values.

    Args:
        fields: The row's values by name. A name that is unlike any setting's is the user's own.
        from_table: Whether the values are a table's cells, and so still text.
        for_speech: Whether the row's prompt is audio.

    Raises:
        InputError: A setting is misspelt, unsupported, or given twice with different values.
    """
    settings: dict[str, Any] = {}
    for name, value in _given(fields, from_table, for_speech, only_settings=False):
        if settings.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {settings[name]!r} and as {value!r}")
    return settings


def _given(
    fields: Mapping[str, Any], from_table: bool, for_speech: bool, only_settings: bool
) -> Iterator[tuple[str, Any]]:
    for spelt, value in fields.items():
        if value is None or value == "":
            continue
        name = _name_of(spelt, for_speech or only_settings)
        is_group = spelt in _MAYBE_GROUPS and isinstance(value, Mapping)
        if (name := "settings" if is_group and any(map(_name_of, value)) else name) is None:
            if only_settings:
                raise InputError(f"there is no setting {spelt!r}")
            continue
        name = SYNONYMS.get(name, name)
        if from_table:
            value = from_cell(spelt, value, _TYPES.get(name, list if name in _GROUPS else object))
        if name in _GROUPS:
            if not isinstance(value, Mapping):
                raise InputError(f"{spelt} must be an object that holds settings")
            yield from _given(value, False, for_speech, only_settings=True)
        elif name not in UNSUPPORTED:
            yield name, from_json(value)
        elif value not in UNSUPPORTED[name][1]:
            raise InputError(
                f"{spelt} is not supported; {UNSUPPORTED[name][0]}. If the field is not a setting, "
                "rename it"
            )


@functools.lru_cache(maxsize=1024)
def _name_of(spelt: object, for_speech: bool = False) -> str | None:
    bare = re.sub(r"[\s_-]", "", str(spelt).lower())
    if for_speech and bare in _SPEECH_NAMES:
        return _SPEECH_NAMES[bare]
    as_long = [name for name in _NAMES if abs(len(name) - len(bare)) <= 1]
    if bare not in _NAMES and (like := difflib.get_close_matches(bare, as_long, 1, _TYPO_LIKENESS)):
        meant = SYNONYMS.get(_NAMES[like[0]], _NAMES[like[0]])
        if meant in _TYPES:
            raise InputError(
                f"there is no setting {spelt!r}; did you mean {meant}? If not, rename the field"
            )
    return _NAMES.get(bare)


def from_json(value: Any) -> Any:
    """Restores a whole number, which pandas writes as 5.0 in a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def from_cell(name: str, cell: str, hint: object) -> object:
    """Parses a table's cell as the type `hint`. A bad number is left for `Settings` to refuse."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if int in kinds or float in kinds:
        with contextlib.suppress(ValueError):
            if float in kinds:
                return float(cell.replace(",", "."))
            return int(re.sub(r"\.0{0,2}\s*$", "", cell))  # 1.000 may mean a thousand.
        return cell
    if set(kinds) == {str, type(None)} or (
        str in kinds and not re.match(r"""\s*(\[\s*['"\]{]|\{\s*['"])""", cell)
    ):
        return cell
    for parse in (json.loads, ast.literal_eval, _parse_switch):  # pandas writes Python's form.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    if hint is object:
        return cell
    raise InputError(f"{name} must be written as JSON, not {cell[:80]!r}")


def _parse_switch(cell: str) -> object:
    return json.loads(cell.lower()) if cell.isalpha() else json.loads(cell)  # Excel writes TRUE.
