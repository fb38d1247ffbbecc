"""Digests that say whether a stored result was made from the same inputs."""

import ast
import dataclasses
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from specjax.system.imports import import_named


@runtime_checkable
class Digested(Protocol):
    """Something that is too large for JSON, such as a recording."""

    def content_digest(self) -> str: ...


def canonical(value: Any) -> Any:
    """Returns `value` as JSON in which equal values look the same, such as 1, 1.0 and NumPy's 1.

    A dataclass gives only the fields that are not at their defaults, so that adding a field changes
    no digest until the field is used. It follows that a default must never change.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if not isinstance(value, str | int | float | list | tuple) and isinstance(value, Digested):
        return value.content_digest()
    if dataclasses.is_dataclass(value):
        value = fields_in_use(value)
    if isinstance(value, Mapping):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):  # Most items are token ids, which need no call.
        return [item if type(item) is int else canonical(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest(value: object) -> str:
    """Returns the SHA-256 of the canonical JSON of `value`, with sorted keys."""
    return sha256(json.dumps(canonical(value), sort_keys=True, separators=(",", ":")))


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def fields_in_use(record: Any) -> dict[str, object]:
    """Returns the fields of a dataclass that are not at their defaults."""

    def default(field: dataclasses.Field) -> object:
        factory = field.default_factory
        return field.default if factory is dataclasses.MISSING else factory()

    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != default(field)}


def code_digest(name: str) -> str:
    """Identifies the module of `package.module:name`, with the user's own modules that it imports.

    Comments and layout do not count, and nor do specjax and other installed packages.
    """
    trees = {module: ast.parse(file.read_bytes()) for module, file in code_files(name).items()}
    return digest({module: ast.unparse(tree) for module, tree in trees.items()})


def code_files(name: str) -> dict[str, Path]:
    """Returns the files that `code_digest` reads, by their modules' names."""
    first = import_named(name).__name__
    installed = _installed_packages() - {first.partition(".")[0]}
    files, unread = dict[str, Path](), [first]
    while unread:
        module = unread.pop()
        if module in files or module.partition(".")[0] in installed:
            continue
        if spec := _find_without_running(module):
            files[module] = Path(str(spec.origin))
            imported = _imports(ast.parse(files[module].read_bytes()), spec.parent)
            unread += [module.rpartition(".")[0], *imported]
    return files


@functools.cache
def _installed_packages() -> set[str]:
    return {"specjax", *sys.stdlib_module_names, *importlib.metadata.packages_distributions()}


def _find_without_running(module: str) -> importlib.machinery.ModuleSpec | None:
    """Returns the spec of a module that has Python source, whether or not it has been imported."""
    spec, parts = None, module.split(".")
    for depth in range(1, len(parts) + 1):
        places = None if spec is None else spec.submodule_search_locations or []
        name = ".".join(parts[:depth])
        known = sys.modules[name].__spec__ if name in sys.modules else None
        if not (spec := known or (name and importlib.machinery.PathFinder.find_spec(name, places))):
            return None
    return spec if spec and str(spec.origin).endswith(".py") else None


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
