"""Finds a checkpoint's files, downloading only those that are needed."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from specjax.errors import InputError

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "tokenizer.model",
    "chat_template.jinja",
]
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    *TOKENIZER_FILES,
]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]


def locate(name: str, files: list[str], revision: str | None = None) -> Path:
    """The folder `name`, or the hub cache's folder for it, holding those `files` that exist."""
    path = Path(name).expanduser()
    if name and os.path.isdir(path):
        return path
    if name and os.path.exists(path):
        raise InputError(f"{name!r} is a file; give the model's folder")
    if name.startswith((".", "/", "~")):
        raise InputError(f"{name!r} does not exist")

    import huggingface_hub
    from huggingface_hub import errors, utils

    # A bar is worth showing only while weights arrive.
    quiet = files is not WEIGHT_FILES or isinstance(
        huggingface_hub.try_to_load_from_cache(name, files[0], revision=revision), str
    )
    try:
        with utils.disable_progress_bars() if quiet else contextlib.nullcontext():
            return Path(
                huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files)
            )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name!r} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"unknown model {name!r}: it is not a folder, and the Hugging Face hub did not supply "
            f"it ({reason}). Check the spelling and the connection, or use random:SHAPE."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path.parent} is not a model: it has no {path.name}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
