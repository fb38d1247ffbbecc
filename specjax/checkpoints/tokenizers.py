"""The tokenizer protocol, its simpler implementations, and comparisons of vocabularies."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from etils import epath

from specjax.checkpoints import hub
from specjax.checkpoints.chat import Chat
from specjax.checkpoints.hub_tokenizer import HubTokenizer, find_tokenizer
from specjax.errors import InputError
from specjax.system.locations import as_path, is_remote, reading

_SENTINEL = re.compile(r"▁?<extra_id_\d+>")
# The protobuf message `normalizer_spec { add_dummy_prefix: false }`. Appended, it edits a model.
_NO_FIRST_SPACE = b"\x1a\x02\x18\x00"


class Tokenizer(Protocol):
    """Converts text to token ids and back."""

    def __hash__(self) -> int:
        """Tables of its tokens are cached by it. An ordinary object's hash will do."""

    @property
    def end_token(self) -> int | None:
        """The id of its EOS token, which ends a chat model's turn."""

    def vocabulary(self) -> Mapping[str, int]:
        """Returns the id of every token."""

    def special_tokens(self) -> Mapping[str, int]:
        """Returns the ids that `decode` leaves out, by their text in a prompt."""

    def encode(self, text: str) -> list[int]:
        """Tokenises a prompt, with the special tokens that the model expects around it."""

    def encode_chat(self, chat: Chat) -> list[int]:
        """Tokenises a conversation in the chat template, up to the start of the model's answer."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, without special tokens. Bytes that are not UTF-8 become U+FFFD."""

    def decode_all(self, ids: Sequence[int]) -> str:
        """Returns the text with its special tokens."""


class ByteTokenizer:
    """The tokenizer of random models. Id 0 pads, 1 ends, 2 is unused, and byte b is id b + 3."""

    end_token = 1
    _SPECIAL = ("<pad>", "</s>", "<unk>")

    def vocabulary(self) -> Mapping[str, int]:
        names = [*self._SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
        return {name: index for index, name in enumerate(names)}

    def special_tokens(self) -> Mapping[str, int]:
        return {}

    def encode(self, text: str) -> list[int]:
        return [byte + 3 for byte in text.encode()]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self.encode(self._render(chat))

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 3 for token in ids if 3 <= token < 259).decode(errors="replace")

    def decode_all(self, ids: Sequence[int]) -> str:
        names = dict(enumerate(self._SPECIAL))
        return _with_names(ids, names, self.decode)

    def _render(self, chat: Chat) -> str:
        turns = [("tools", json.dumps(chat.tools))] if chat.tools else []
        for one in chat.messages:
            calls = json.dumps(one["tool_calls"]) if one.get("tool_calls") else ""
            turns.append((one["role"], (one.get("content") or "") + calls))
        turns += [] if chat.continues else [("assistant", "")]
        return "\n".join(f"{role}: {text}" for role, text in turns)


class SentencePieceTokenizer:
    """A `Tokenizer` from a lone SentencePiece model.

    Args:
        file: The model's file.
        for_encoder: Whether prompts go to an encoder, and so end with EOS. Otherwise they start
            with BOS.
    """

    FILE = "spiece.model"

    def __init__(self, file: Path | epath.Path, for_encoder: bool) -> None:
        import sentencepiece

        with reading(file):
            self._bytes = file.read_bytes()
        try:
            self._inner = sentencepiece.SentencePieceProcessor()
            self._inner.LoadFromSerializedProto(self._bytes)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{file} is neither a .json tokenizer nor a SentencePiece model"
            ) from error
        inner = self._inner
        # SentencePiece puts a space before each text. Llama's model also keeps the text's own, so
        # what follows a special token would gain one. T5's drops them, and needs the new one.
        self._after_name = inner
        if inner.normalize(" a") != inner.normalize("a"):
            self._after_name = sentencepiece.SentencePieceProcessor()
            self._after_name.LoadFromSerializedProto(self._bytes + _NO_FIRST_SPACE)
        self.end_token = inner.eos_id() if inner.eos_id() >= 0 else None
        self._before = [inner.bos_id()] if not for_encoder and inner.bos_id() >= 0 else []
        self._after = [inner.eos_id()] if for_encoder and inner.eos_id() >= 0 else []
        self._special = {
            piece.removeprefix("▁"): index
            for piece, index in self.vocabulary().items()
            if inner.is_control(index) or inner.is_unknown(index) or _SENTINEL.fullmatch(piece)
        }
        if for_encoder and "<extra_id_0>" not in self._special:  # T5 counts them down from the end.
            self._special |= {f"<extra_id_{n}>": len(inner) + 99 - n for n in range(100)}
        self._names = {index: name for name, index in self._special.items()}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_name = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def vocabulary(self) -> Mapping[str, int]:
        return {self._inner.id_to_piece(index): index for index in range(len(self._inner))}

    def special_tokens(self) -> Mapping[str, int]:
        return self._special

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for at, part in enumerate(self._any_name.split(text)):  # Text and names take turns.
            pieces = self._after_name if at else self._inner
            ids += [self._special[part]] if at % 2 else pieces.encode(part)
        return [*self._before, *ids, *self._after]

    def encode_chat(self, chat: Chat) -> list[int]:
        raise InputError("a SentencePiece model has no chat template; give a plain prompt")

    def decode(self, ids: Sequence[int]) -> str:
        size = len(self._inner)
        return self._inner.decode([one for one in ids if one < size and one not in self._names])

    def decode_all(self, ids: Sequence[int]) -> str:
        # The anchor keeps the space that SentencePiece drops at the start of a text.
        anchor = self._inner.encode("a")
        text = _with_names(ids, self._names, lambda run: self.decode([*anchor, *run])[1:])
        return text.removeprefix(" ")

    def save(self, folder: Path) -> None:
        (folder / self.FILE).write_bytes(self._bytes)


def _with_names(
    ids: Sequence[int], names: Mapping[int, str], decode: Callable[[list[int]], str]
) -> str:
    """Decodes the runs of ordinary tokens, and puts the special tokens' names between them."""
    runs = itertools.groupby(ids, names.__contains__)
    return "".join(
        "".join(names[token] for token in run) if is_special else decode(list(run))
        for is_special, run in runs
    )


def load_tokenizer(name: str, for_encoder: bool) -> Tokenizer:
    """Loads a tokenizer that the user names apart from a model.

    Args:
        name: A hub `NAME[@REVISION]`, a folder, a tokenizer's JSON file or a SentencePiece model.
        for_encoder: Whether prompts go to an encoder. Only a SentencePiece model needs to be told.

    Returns:
        The tokenizer.

    Raises:
        InputError: If there is no readable tokenizer of that name.
    """
    if is_remote(name):
        return SentencePieceTokenizer(as_path(name), for_encoder)
    if os.path.isfile(path := Path(os.path.expanduser(name))):
        if path.name in hub.SMALL_FILES and path.with_name("tokenizer_config.json").exists():
            return HubTokenizer(path.parent)  # Its special tokens and chat template lie beside it.
        return (
            HubTokenizer(path)
            if path.suffix == ".json"
            else SentencePieceTokenizer(path, for_encoder)
        )
    tokenizer = find_tokenizer(hub.locate(name, hub.SMALL_FILES))
    if tokenizer is None:
        raise InputError(f"{name!r} has no tokenizer.json, vocab.json or SentencePiece model")
    return tokenizer


def first_difference(first: Tokenizer, second: Tokenizer) -> str | None:
    """Describes the first id that both tokenizers have but map to different tokens, if any."""
    if first is second:
        return None
    ours, theirs = ({i: piece for piece, i in t.vocabulary().items()} for t in (first, second))
    for index in sorted(ours.keys() & theirs.keys()):
        if ours[index] != theirs[index]:
            return f"id {index} is {ours[index]!r} in one and {theirs[index]!r} in the other"
    return None


def token_texts(tokenizer: Tokenizer, vocab_size: int) -> dict[int, str | bytes]:
    """Returns the text that each id decodes to or, if it has none alone, its token as bytes."""
    anchor = tokenizer.encode("a")  # Decoding drops a space at the very start of a text.
    before, texts = len(tokenizer.decode(anchor)), dict[int, str | bytes]()
    for name, index in tokenizer.vocabulary().items():
        if index < vocab_size:
            text = tokenizer.decode([*anchor, index])[before:]
            readable = text and "\ufffd" not in text
            texts[index] = text if readable else name.encode()
    return texts


@functools.lru_cache(maxsize=4)
def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> dict[int, bytes]:
    """Returns the bytes that each id adds to a text. A special token adds none, and is left out."""
    # Byte-level BPE writes each byte as a character: itself if it is visible, else from 256 on.
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = enumerate(sorted({*range(256)} - {*visible}), 256)
    byte_of = {chr(byte): byte for byte in visible} | {chr(at): byte for at, byte in others}
    found, anchor = dict[int, bytes](), tokenizer.encode("a")
    for index, text in token_texts(tokenizer, vocab_size).items():
        if isinstance(text, str):
            found[index] = text.encode()
        elif tokenizer.decode([*anchor, index]) != tokenizer.decode(anchor):
            if fallback := re.fullmatch(r"<0x(\w\w)>", name := text.decode()):
                found[index] = bytes.fromhex(fallback[1])
            else:
                is_bytes = all(letter in byte_of for letter in name)
                found[index] = bytes(map(byte_of.__getitem__, name)) if is_bytes else text
    return found


def drops_first_space(tokenizer: Tokenizer) -> bool:
    """Returns whether decoding removes a space from the first token, as SentencePiece does."""
    ids, special = tokenizer.encode("a"), {*tokenizer.special_tokens().values()}
    ids = [token for token in ids if token not in special]
    return tokenizer.decode(ids * 2) == "a a" and tokenizer.decode(ids) == "a"
