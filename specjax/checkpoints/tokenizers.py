"""Text to token ids and back."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from specjax.checkpoints import hub
from specjax.errors import InputError

Messages = Sequence[Mapping[str, str]]  # Each has a "role" and a "content".


class Tokenizer(Protocol):
    def vocabulary(self) -> Mapping[str, int]: ...

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the model expects around a prompt."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation in the model's chat template, up to the start of its answer."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens. Bytes that are not UTF-8 become U+FFFD."""


class ByteTokenizer:
    """For random models: ids 0 to 2 are padding, the end and a spare; 3 to 258 are UTF-8 bytes."""

    end_token = 1

    def vocabulary(self) -> Mapping[str, int]:
        names = ["<pad>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        return {name: index for index, name in enumerate(names)}

    def encode(self, text: str) -> list[int]:
        return [byte + 3 for byte in text.encode()]

    def encode_chat(self, messages: Messages) -> list[int]:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return self.encode(f"{turns}assistant: ")

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 3 for token in ids if 3 <= token < 259).decode(errors="replace")


class HubTokenizer:
    """A tokenizer in Hugging Face's format. No code from its folder is run."""

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That torch is absent.
        import transformers

        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # A damaged file can raise anything, even a bare Exception.
            raise InputError(f"cannot read the tokenizer in {folder}: {error}") from error

    def vocabulary(self) -> Mapping[str, int]:
        return self._inner.get_vocab()

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text, verbose=False)

    def encode_chat(self, messages: Messages) -> list[int]:
        import jinja2

        if not self._inner.chat_template:
            raise InputError(
                "this tokenizer has no chat template; give a plain prompt, without chat"
            )
        try:
            text = self._inner.apply_chat_template(
                [dict(message) for message in messages], add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template refused the conversation: {error}") from error
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        # The clean-up would rewrite text that has already been streamed.
        return self._inner.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def find_tokenizer(folder: Path) -> Tokenizer | None:
    files = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
    return HubTokenizer(folder) if any((folder / name).exists() for name in files) else None


def load_tokenizer(name: str) -> Tokenizer:
    """From a hub name, a folder, or a file in that folder."""
    path = Path(name).expanduser()
    tokenizer = find_tokenizer(path.parent if path.is_file() else hub.locate(name, hub.SMALL_FILES))
    if tokenizer is None:
        raise InputError(f"{name!r} has no tokenizer.json, vocab.json or SentencePiece model")
    return tokenizer


def first_difference(first: Tokenizer, second: Tokenizer) -> str | None:
    """An id that the two read differently, in words. Ids that only one of them has are fine."""
    ours, theirs = ({i: piece for piece, i in t.vocabulary().items()} for t in (first, second))
    for index in sorted(ours.keys() & theirs.keys()):
        if ours[index] != theirs[index]:
            return f"id {index} is {ours[index]!r} in one and {theirs[index]!r} in the other"
    return None
