"""The languages and tasks of a speech model, as people name them."""

import os
import re
from collections.abc import Sequence

from specjax.errors import InputError

TASKS = ("transcribe", "translate")


def language_code(name: str, codes: Sequence[str]) -> str:
    """Returns the one of a model's `codes` that is meant by `de`, `de-AT`, `<|de|>` or `German`."""
    bare = name.strip().strip("<|>").lower()
    if (code := re.split("[-_]", bare)[0]) not in codes:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # About torch's absence.
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(bare, code)
    if code not in codes:
        raise InputError(f"the model has no language {name!r}; it has {', '.join(sorted(codes))}")
    return code
