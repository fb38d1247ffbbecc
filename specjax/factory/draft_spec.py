"""The syntax of `--draft`: which method or model a name stands for."""

import dataclasses
import functools
import os
import re

from specjax.checkpoints import Checkpoint
from specjax.errors import InputError
from specjax.factory.factories import import_factory, names_a_factory
from specjax.system.locations import Location


@dataclasses.dataclass(frozen=True)
class DraftSpec:
    """A value of `--draft`, such as `lookup+google-t5/t5-small`. It is checked when it is made."""

    draft: str = "none"

    def __post_init__(self) -> None:
        if self.copies_first and self.source in ("", "none", "lookup", "suffix"):
            raise InputError(f"{self.draft!r} needs a model, recycle or skip after the +")
        if self.draft.endswith("+lookup") and not os.path.isdir(self.draft):
            raise InputError(f"lookup comes first: lookup+{self.draft.removesuffix('+lookup')}")
        if file := re.fullmatch(r"(?:.*/)?(\w+)\.py(:\w+)", self.source):
            raise InputError(
                f"name a factory by its module, as {file[1]}{file[2]}, and run from its folder"
            )
        if self.kind == "factory":
            import_factory(self.source)

    @property
    def copies_first(self) -> bool:
        """Whether prompt lookup is tried first, and `source` drafts only if it finds no match."""
        return self.draft.startswith("lookup+")

    @property
    def source(self) -> str:
        """The method or model, without any `lookup+` before it."""
        return self.draft.removeprefix("lookup+")

    @functools.cached_property
    def kind(self) -> str:
        """What `source` is: none, lookup, suffix, recycle, self, skip, factory or model."""
        if self.source in ("none", "lookup", "suffix", "recycle", "self"):
            return self.source
        if self.source.partition(":")[0] == "skip":
            return "skip"
        return "factory" if names_a_factory(self.source) else "model"


def draft_name(draft: Location | Checkpoint | None) -> str:
    """Spells a draft as `--draft` would. A path or a checkpoint is a model, whatever its name."""
    if draft is None or isinstance(draft, str):
        return "none" if draft is None else draft
    if not isinstance(draft, os.PathLike | Checkpoint):
        raise InputError(
            f"draft must be a name or a path, not a {type(draft).__name__}; to use a drafter "
            "object, call engine.replace(drafter=...)"
        )
    return os.path.join(".", draft.name if isinstance(draft, Checkpoint) else draft)
