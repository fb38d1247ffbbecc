"""Finds a `HeadsMethod` by its name, which is built in or is `package.module:NAME`.

Importing a module runs its code, and a folder of heads may come from anywhere. So a name that was
read from a folder is imported only if the user has named it too.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from specjax.drafters.heads.dflash import DFLASH
from specjax.drafters.heads.eagle import EAGLE
from specjax.drafters.heads.eagle3 import EAGLE3
from specjax.drafters.heads.medusa import MEDUSA
from specjax.drafters.heads.method import HeadsMethod
from specjax.errors import InputError
from specjax.models import Config
from specjax.models.heads import HeadsConfig
from specjax.system import machine
from specjax.system.imports import import_named, is_import_name, search_current_folder

BUILT_IN: dict[str, HeadsMethod] = {
    "medusa": MEDUSA,
    "eagle": EAGLE,
    "eagle3": EAGLE3,
    "dflash": DFLASH,
}
ALLOWED_VARIABLE = "SPECJAX_HEADS_METHODS"


def is_method_name(name: str) -> bool:
    """Returns whether `name` is built in, or has the form `package.module:NAME`."""
    return name in BUILT_IN or is_import_name(name)


def import_method(name: str) -> HeadsMethod:
    """Returns the method of a name that the user has given, importing its module if need be."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    module, _, attribute = name.partition(":")
    if not isinstance(method := vars(import_named(name)).get(attribute), HeadsMethod):
        raise InputError(f"the module {module} has no HeadsMethod called {attribute!r}")
    return method


def stored_method(name: str, folder: object) -> HeadsMethod:
    """Returns the method that `folder` names.

    Raises:
        InputError: That would import a module which the user has not asked for.
    """
    if not is_method_name(name):
        raise InputError(f"{folder} holds heads of a method that this specjax lacks, {name!r}")
    module = name.partition(":")[0]
    if name in allowed_names() or module in sys.modules or _trust_file(name).exists():
        return import_method(name)
    raise InputError(
        f"{folder} holds heads of the method {name}, and specjax runs no code just because a "
        f"folder names it. If you trust that code, set {ALLOWED_VARIABLE}={name}, or in Python "
        f"import {module} first"
    )


def allowed_names() -> list[str]:
    """Returns the built-in names, and those that the environment variable lists."""
    listed = os.environ.get(ALLOWED_VARIABLE, "").replace(",", " ").split()
    return [*BUILT_IN, *filter(is_method_name, listed)]


def trust(name: str) -> None:
    """Records that the user trains with this method, so that later commands may import it."""
    if name not in BUILT_IN:
        with contextlib.suppress(OSError):  # Then loading explains the other ways to allow it.
            _trust_file(name).parent.mkdir(parents=True, exist_ok=True)
            _trust_file(name).write_text(name)


def name_of(method: HeadsMethod) -> str:
    """Returns the name under which another process can import `method`."""
    for name, built_in in BUILT_IN.items():
        if built_in is method:
            return name
    # `sys.modules` lists a module before those that import it, so this finds the definition.
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module.__name__ != "__main__":
            for attribute, value in list(vars(module).items()):
                if value is method:
                    return f"{module_name}:{attribute}"
    raise InputError(
        "the folder must store the method's name, so define the HeadsMethod at the top level of a "
        "module that can be imported, and not in a function, a notebook or the main script"
    )


def default_config(
    name: str, target: Config, target_name: str, layers: Sequence[int] = ()
) -> HeadsConfig:
    """Returns a method's config for `target`, with the whole vocabulary and any given `layers`."""
    method = import_method(name)
    layers = tuple(map(int, layers or method.hidden_layers(target)))
    if not all(-target.layers - 1 <= layer <= target.layers for layer in layers):
        raise InputError(
            f"{name} reads the hidden layers {layers}, but {target_name} has {target.layers} layers"
        )
    return HeadsConfig(
        method=name,
        builder=method.build,
        target=target,
        target_name=target_name,
        hidden_layers=layers,
        depth=method.depth,
        vocabulary=tuple(range(target.vocab_size)),
    )


def _trust_file(name: str) -> Path:
    """The file depends on where the package is, so that a namesake elsewhere is not trusted."""
    search_current_folder()
    spec = importlib.util.find_spec(re.split("[.:]", name)[0])  # This runs none of its code.
    places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    key = "\0".join([name, *map(os.path.realpath, places or ())])
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()
    return machine.cache_dir().parent / "heads-methods" / digest  # For every kind of processor.
