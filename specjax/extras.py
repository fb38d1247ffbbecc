"""Optional dependencies, imported when first needed."""

import importlib
from types import ModuleType

from specjax.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the package {error.name}; in the clone, run: pip install '.[{extra}]'"
        ) from error
