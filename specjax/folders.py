"""What the folders of long runs share: one run at a time, and JSON files that carry a version."""

import json
from typing import Any, Self

import filelock
from etils import epath

from specjax import cluster
from specjax.errors import InputError
from specjax.locations import Location, as_folder, is_remote, reading, write_atomically, writing

Json = dict[str, Any]


def write_versioned(path: epath.Path, content: Json, version: int) -> None:
    write_atomically(path, json.dumps({"format_version": version, **content}, indent=1) + "\n")


def read_versioned(path: epath.Path, version: int) -> Json:
    with reading(path):
        content = json.loads(path.read_bytes())
    found = content.pop("format_version", None) if isinstance(content, dict) else None
    if found != version:
        raise InputError(f"{path} has format version {found}; this specjax reads {version}")
    return content


class RunFolder:
    """Use it in a `with` block, which keeps other runs out of a local folder."""

    def __init__(self, location: Location) -> None:
        self.path = as_folder(location)
        self._lock = None if is_remote(location) else filelock.FileLock(self.path / ".lock", 0)

    def __enter__(self) -> Self:
        try:
            cluster.on_leader(self._claim)
            self._on_every_host()
        except InputError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def _holds_other_files(self) -> bool:
        raise NotImplementedError

    def _record_run(self) -> None:
        """With the lock held. It refuses a folder that another run has begun."""
        raise NotImplementedError

    def _on_every_host(self) -> None:
        pass

    def _make(self, folder: epath.Path) -> None:
        if not is_remote(folder):  # A bucket has no folders.
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)

    def _claim(self) -> None:
        with reading(self.path):
            if self._holds_other_files():
                raise InputError(f"{self.path} holds other files; give a new or empty folder")
        self._make(self.path)
        with writing(self.path):
            try:
                if self._lock is not None:
                    self._lock.acquire()
            except filelock.Timeout as error:
                raise InputError(f"another run is using {self.path}") from error
        self._record_run()
