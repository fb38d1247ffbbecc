"""Hugging Face tokenizers. No code from a checkpoint is run.

transformers takes seconds to build a tokenizer from a folder's files. The `tokenizers` pipeline
that it builds is therefore cached, and later runs import transformers only for a chat template.
"""

import contextlib
import datetime
import functools
import hashlib
import importlib.metadata
import inspect
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.checkpoints import hub
from specjax.checkpoints.chat import Chat, require_whole
from specjax.errors import InputError
from specjax.system import machine
from specjax.system.locations import reading
from specjax.system.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
# Some templates print today's date, and a seed's text would then change overnight. This is the one
# that Llama 3's template falls back on.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_STEPS = ("encode", "_encode_plus", "decode", "_decode", "get_vocab")


class HubTokenizer:
    """A `Tokenizer` from Hugging Face files.

    Args:
        path: A model's folder, or a lone tokenizer.json.
        cached: The file that caches the pipeline. With it, `path` may be read again later, so it
            must not be a temporary folder.
    """

    def __init__(self, path: Path, cached: Path | None = None) -> None:
        self._path = path
        self._pipeline = cached and (
            _read_pipeline(cached) or _cache_pipeline(self._transformers, cached)
        )
        added = (
            self._pipeline.get_added_tokens_decoder()
            if self._pipeline
            else self._transformers.added_tokens_decoder
        )
        self._special = {token.content: index for index, token in added.items() if token.special}

    def vocabulary(self) -> Mapping[str, int]:
        return (self._pipeline or self._transformers).get_vocab()

    def special_tokens(self) -> Mapping[str, int]:
        return self._special

    def encode(self, text: str) -> list[int]:
        if self._pipeline:
            return self._pipeline.encode(text).ids
        return self._transformers.encode(text, verbose=False)

    @property
    def end_token(self) -> int | None:
        return self._transformers.eos_token_id

    def describe(self) -> dict[str, Any]:
        """Returns the names of its main special tokens, and its chat template."""
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return {name: getattr(self._transformers, name) for name in names}

    def encode_chat(self, chat: Chat) -> list[int]:
        if not self._transformers.chat_template:
            raise InputError(
                "this tokenizer has no chat template; give a plain prompt, without chat or system"
            )
        arguments = inspect.signature(self._transformers.apply_chat_template).parameters
        if taken := chat.variables.keys() & arguments.keys() - {"documents"}:
            raise InputError(f"chat_template_kwargs: {min(taken)} is no variable of the template")
        require_whole(chat, functools.partial(self._apply_template, tokenize=False))
        return self._apply_template(chat, return_dict=False, tokenizer_kwargs={"verbose": False})

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode(list(ids), skip_special_tokens=True)

    def decode_all(self, ids: Sequence[int]) -> str:
        return self._decode(list(ids), skip_special_tokens=False)

    def _decode(self, ids: list[int], **options: bool) -> str:
        if self._pipeline:
            return self._pipeline.decode(ids, **options)
        # The clean-up would rewrite text that has already been streamed.
        return self._transformers.decode(ids, clean_up_tokenization_spaces=False, **options)

    def _apply_template(self, chat: Chat, **options: object) -> Any:
        try:
            template = self._transformers.get_chat_template(tools=chat.tools)
            return self._transformers.apply_chat_template(
                [dict(message) for message in chat.messages],
                tools=chat.tools,
                add_generation_prompt=not chat.continues,
                continue_final_message=chat.continues,
                chat_template=_TODAY.sub(
                    lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template
                ),
                **options,
                **chat.variables,
            )
        except Exception as error:  # It runs in a sandbox, but can raise anything there.
            raise InputError(f"the chat template refused the conversation: {error}") from error

    def save(self, folder: Path) -> None:
        tokenizer = self._transformers
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers raises a bare Exception, even for a full disk.
            raise OSError(str(error)) from error

    @functools.cached_property
    def _transformers(self) -> Any:
        # On import, transformers would warn that torch is absent.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        import transformers

        try:
            if self._path.is_file():
                return transformers.PreTrainedTokenizerFast(tokenizer_file=str(self._path))
            return _from_folder(self._path)
        except Exception as error:  # A damaged file can raise anything, even a bare Exception.
            raise InputError(f"cannot read the tokenizer in {self._path}: {error}") from error


def _from_folder(folder: Path) -> Any:
    """Builds transformers' tokenizer, and refuses where that would quietly be another one."""
    import transformers

    own = _read_if_there(folder / "tokenizer_config.json")
    declared = str(own.get("tokenizer_class")).removesuffix("Fast")
    if "Tokenizer" in str(own.get("auto_map")) and not hasattr(transformers, declared):
        raise InputError(
            "auto_map names tokenizer code of its own, which specjax never runs; if the files "
            "alone give the right ids, delete that entry in a copy"
        )
    # Some of Mistral's tokenizer.json files split text unlike the tekken.json beside them, which
    # the model was trained with. Giving either value also keeps AutoTokenizer from preferring
    # mistral-common where that is installed, as its class ignores the checkpoint's chat template.
    mend = own.get("fix_mistral_regex", (folder / "tekken.json").exists())
    is_mistrals = declared == "MistralCommonBackend"
    loader = transformers.PreTrainedTokenizerFast if is_mistrals else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=mend)
    # Without its files, a class makes up a vocabulary of special tokens and perhaps a space.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        kind, files = type(tokenizer).__name__, " or ".join(tokenizer.vocab_files_names.values())
        raise InputError(f"its class, {kind}, finds no vocabulary in {files}")
    return tokenizer


def _read_if_there(file: Path) -> dict[str, Any]:
    return hub.read_json(file) if file.exists() else {}


def _read_pipeline(file: Path) -> Any:
    """Returns the cached pipeline, or None if the file is missing or damaged."""
    import tokenizers

    with contextlib.suppress(Exception):  # The parser raises a bare Exception.
        return tokenizers.Tokenizer.from_str(read_versioned(file, FORMAT_VERSION)["pipeline"])
    return None


def _cache_pipeline(tokenizer: Any, file: Path) -> Any:
    """Caches and returns the pipeline, or returns None if the class adds steps in Python."""
    import transformers

    kind, plain = type(tokenizer), transformers.PreTrainedTokenizerFast
    adds_steps = any(getattr(kind, step, None) is not getattr(plain, step) for step in _STEPS)
    # Whisper's class only hides timestamps and prompts, which specjax leaves out by their ids.
    if tokenizer.split_special_tokens or (adds_steps and kind.__name__ != "WhisperTokenizer"):
        return None
    pipeline = tokenizer.backend_tokenizer
    pipeline.no_truncation()
    pipeline.no_padding()
    with contextlib.suppress(OSError, InputError):  # The compile cache warns if this fails.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_versioned(file, {"pipeline": pipeline.to_str()}, FORMAT_VERSION)
    return pipeline


_IN_USE = weakref.WeakValueDictionary[str, HubTokenizer]()


def find_tokenizer(folder: Path) -> HubTokenizer | None:
    """Returns a folder's tokenizer, if it has one. Folders with the same files share one object."""
    config = _read_if_there(folder / "config.json")
    declared = (config | _read_if_there(folder / "tokenizer_config.json")).get("tokenizer_class")
    has_vocabulary = any(file for name in hub.VOCABULARY_FILES for file in folder.glob(name))
    if not has_vocabulary and declared != "ByT5Tokenizer":  # That one needs no file.
        return None
    # These choose the tokenizer's class, and whether Mistral's pattern is mended.
    about = [config.get(name) for name in ("model_type", "model_name", "tokenizer_class")]
    about += [config.get("transformers_version") if config.get("model_type") == "mistral" else None]
    about += map(importlib.metadata.version, ("transformers", "tokenizers"))
    digest = hashlib.sha256(repr(about).encode())
    with reading(folder):
        for file in sorted(file for name in hub.TOKENIZER_FILES for file in folder.glob(name)):
            digest.update(repr((file.name, file.stat().st_size)).encode())
            digest.update(file.read_bytes())
    key = digest.hexdigest()[:32]
    cached = machine.cache_dir() / "tokenizers" / f"{key}.json"
    return _IN_USE.get(key) or _IN_USE.setdefault(key, HubTokenizer(folder.absolute(), cached))
