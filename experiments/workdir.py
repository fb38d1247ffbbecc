"""A work folder: the config that made it, and a file for each finished cell."""

import json
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from specjax import InputError, cluster
from specjax.locations import Location, as_path, is_remote, names_in, reading, write_atomically

FORMAT_VERSION = 1
Json = dict[str, Any]


def save(path: epath.Path, content: Json) -> None:
    write_atomically(
        path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n"
    )


def load(path: epath.Path) -> Json:
    with reading(path):
        content = json.loads(path.read_bytes())
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this specjax reads {FORMAT_VERSION}"
        )
    return content


def _differences(old: Any, new: Any, path: str = "config") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            if key in old or new[key]:  # A field from a later release is off by default.
                yield from _differences(old.get(key), new.get(key), f"{path}.{key}")
    elif old != new:
        yield f"{path} was {old!r} and is now {new!r}"


class Workdir:
    """Use it in a `with` block, which keeps other runs out of a local folder."""

    def __init__(self, path: Location, config: Json) -> None:
        self.path, self._config = as_path(path), json.loads(json.dumps(config))
        self._lock = None if is_remote(path) else filelock.FileLock(self.path / ".lock", timeout=0)

    def __enter__(self) -> "Workdir":
        try:
            cluster.on_leader(self._claim)
        except InputError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def cell_file(self, name: str) -> epath.Path:
        return self.path / "cells" / f"{name}.json"

    def finished(self) -> list[str]:
        return [name.removesuffix(".json") for name in names_in(self.path / "cells")]

    def _claim(self) -> None:
        config_file = self.path / "config.json"
        with reading(self.path):
            if (names := names_in(self.path)) and config_file.name not in names:
                raise InputError(f"{self.path} holds other files; give a new or empty work folder")
        try:
            if self._lock is not None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
            # With no cell yet there is nothing to mix up, so a mistyped config can be corrected.
            if not self.finished():
                save(config_file, {"config": self._config})
            elif changed := next(_differences(load(config_file)["config"], self._config), None):
                raise InputError(
                    f"{self.path} was made by another config ({changed}); use a new folder"
                )
            if self._lock is not None:
                (self.path / "cells").mkdir(exist_ok=True)
        except filelock.Timeout as error:
            raise InputError(f"another run is using {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot use {self.path} as a work folder: {error}") from error
