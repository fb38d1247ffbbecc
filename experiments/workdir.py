"""A work folder: the config that made it, and a file for each finished cell."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from specjax import InputError

FORMAT_VERSION = 1
Json = dict[str, Any]


def write_atomically(path: Path, content: str | bytes) -> None:
    """After a kill or a full disk, `path` holds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save(path: Path, content: Json) -> None:
    write_atomically(
        path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n"
    )


def load(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this specjax reads {FORMAT_VERSION}"
        )
    return content


def _differences(old: Any, new: Any, path: str = "config") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}")
    elif old != new:
        yield f"{path} was {old!r} and is now {new!r}"


class Workdir:
    """Use it in a `with` block, which keeps other runs out."""

    def __init__(self, path: Path, config: Json) -> None:
        self.path, self._config = path, json.loads(json.dumps(config))
        self._lock = filelock.FileLock(path / ".lock", timeout=0)

    def __enter__(self) -> "Workdir":
        config_file = self.path / "config.json"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not config_file.exists() and any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} holds other files; give a new or empty work folder")
            self._lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"another run is using {self.path}") from error
        except OSError as error:
            raise InputError(
                f"cannot use {self.path} as a work folder: {error.strerror}"
            ) from error
        # With no cell yet there is nothing to mix up, so a mistyped config can just be corrected.
        if not any(self.path.glob("cells/*.json")):
            save(config_file, {"config": self._config})
        elif changed := next(_differences(load(config_file)["config"], self._config), None):
            self._lock.release()
            raise InputError(
                f"{self.path} was made by another config ({changed}); use a new folder"
            )
        (self.path / "cells").mkdir(exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def cell_file(self, name: str) -> Path:
        return self.path / "cells" / f"{name}.json"
