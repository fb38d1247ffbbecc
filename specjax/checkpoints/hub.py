"""Finds a checkpoint's files, downloading only those that are needed."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from specjax.errors import InputError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILE = "adapter_config.json"
VOCABULARY_FILES = [
    "tokenizer.json",
    "tokenizer.*.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
SMALL_FILES = ["config.json", "generation_config.json", ADAPTER_FILE, INDEX_FILE, *TOKENIZER_FILES]


def locate(name: str, files: list[str], commit: str | None = None, progress: bool = False) -> Path:
    """Finds a model's folder, downloading to the Hugging Face cache if `name` is not a local one.

    Args:
        name: A folder, or a hub name, which may end in `@` and a branch, tag, commit or refs/pr/N.
        files: Patterns of the files to download, of which the model may lack some.
        commit: The commit at which an earlier call found `name`, so that all files are from one.
        progress: Whether to show a progress bar.

    Returns:
        The local folder.

    Raises:
        InputError: If there is no such model, or the download fails.
    """
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if name and os.path.exists(path):
        raise InputError(f"{name!r} is a file; give the model's folder")
    if name.startswith((".", "/", "~")):
        raise InputError(f"{name!r} does not exist")
    repository, has_revision, revision = name.partition("@")
    if has_revision and not revision:
        raise InputError(f"{name!r} needs a branch, a tag, a commit or refs/pr/N after the @")

    import huggingface_hub
    from huggingface_hub import utils

    try:
        with contextlib.nullcontext() if progress else utils.disable_progress_bars():
            return Path(
                huggingface_hub.snapshot_download(
                    repository, revision=commit or revision or None, allow_patterns=files
                )
            )
    except Exception as error:  # Besides the hub's own errors, a full disk or a broken connection.
        raise InputError(_failure(name, error, is_known=commit is not None)) from error


def _failure(name: str, error: Exception, is_known: bool) -> str:
    """Says why a download failed. Only a name that the hub denies is called unknown."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name!r} is gated: accept its terms on huggingface.co, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"unknown revision in {name!r}: the model has no such branch, tag, commit or ref"
    # This error says only that the cache lacks a file. Its cause says why the hub gave none.
    cause = (type(error) is errors.LocalEntryNotFoundError and error.__cause__) or error
    reason = str(cause).strip().partition("\n")[0]
    if isinstance(cause, errors.HFValidationError | errors.RepositoryNotFoundError):
        return (
            f"unknown model {name!r}: it is not a folder, and the Hugging Face hub does not have "
            f"it ({reason}). Check the spelling, run `hf auth login` if it is private, or use "
            "random:SHAPE."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled) and not is_known:
        return (
            f"unknown model {name!r}: it is neither a folder nor downloaded, and HF_HUB_OFFLINE "
            "is set. Check the spelling and the connection, or use random:SHAPE."
        )
    advice = "" if is_known else "Check the spelling and the connection. "
    return (
        f"cannot download {name!r} ({type(cause).__name__}: {reason}). {advice}"
        "Run this again to go on."
    )


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """Reads a model's config.json, unless other files in the folder would change the model."""
    if (folder / ADAPTER_FILE).exists():
        raise InputError(
            f"{name} holds an adapter ({ADAPTER_FILE}), which specjax does not apply. Merge it "
            "first, with peft's AutoPeftModelForCausalLM (for T5, AutoPeftModelForSeq2SeqLM): "
            "from_pretrained(NAME).merge_and_unload().save_pretrained(FOLDER), and save the "
            "tokenizer there too. If the weights beside it are already merged, delete that file "
            "in a copy."
        )
    config = read_json(folder / "config.json")
    if config.get("configuration_files"):
        raise InputError(
            f"{name}: config.json: configuration_files is not supported; in a copy, replace "
            "config.json with the file that is meant"
        )
    return config


def weight_files(name: str, folder: Path, is_drafter: bool = False) -> list[Path]:
    """Returns the safetensors files that transformers would read, and downloads any it lacks."""
    config, commit = read_config(name, folder), revision_of(name, folder)

    def fetch(files: list[str], progress: bool = True) -> list[Path]:
        for file in files:
            if os.path.isabs(file) or ".." in Path(file).parts:
                raise InputError(f"{name} names the weights {file}, which are outside its folder")
        if not all((folder / file).exists() for file in files):
            # The hub's client warns if no file matches, and config.json always does.
            locate(name, ["config.json", *files], commit, progress)
        return [folder / file for file in files]

    if (named := config.get("transformers_weights")) is None:
        is_split = (folder / INDEX_FILE).exists()
        (file,) = fetch([SINGLE_FILE], progress=not is_split)  # It wins even over an index.
        if not (file.exists() or is_split):
            raise InputError(_no_safetensors(name, config, commit is not None, is_drafter))
        file = file if file.exists() else folder / INDEX_FILE
    elif str(named).endswith((".safetensors", ".safetensors.index.json")):
        (file,) = fetch([named])
    else:
        raise InputError(f"{name}: transformers_weights = {named!r} is not a safetensors file")
    if file.suffix == ".safetensors":
        return [file]
    listed = read_json(file).get("weight_map")
    if not (isinstance(listed, dict) and all(isinstance(one, str) for one in listed.values())):
        raise InputError(f"{file} has no weight_map from tensors to files")
    return fetch(sorted(set(listed.values())))


def _no_safetensors(name: str, config: dict[str, Any], on_hub: bool, is_drafter: bool) -> str:
    ways = [
        f"{name} has no {SINGLE_FILE}. Other formats are not read, as a pickle can run code.",
        "In a copy of its folder, convert one with safetensors.torch.save_file(torch.load("
        f"'pytorch_model.bin', 'cpu', weights_only=True), '{SINGLE_FILE}')."
        if is_drafter
        else "transformers converts one with from_pretrained(NAME).save_pretrained(FOLDER).",
    ]
    if on_hub:
        ways.append(
            "If you are offline, connect to look for the file. A pull request on the model's page "
            f"may add it: name that as NAME@REVISION, here {name.partition('@')[0]}@refs/pr/N."
        )
    if config.get("model_type") == "t5":
        ways.append(
            "Google's T5 models are also T5X checkpoints, such as "
            "gs://t5-data/pretrained_models/t5x/t5_1_1_xxl (see docs/models.md)."
        )
    return " ".join(ways)


def revision_of(name: str, folder: Path) -> str | None:
    """Returns the hub's commit for the folder that `locate` gave, or None for a local model."""
    return None if Path(os.path.expanduser(name)).is_dir() else folder.name


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, and raises an `InputError` if the file is missing or is not one."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path.parent} is not a model: it has no {path.name}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
