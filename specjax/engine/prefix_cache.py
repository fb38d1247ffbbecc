"""Prefix caching: a prompt that starts like a recent text reuses that text's KV cache."""

import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Sequence

from specjax.checkpoints.fill import weight_bytes
from specjax.core import State
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import SHORTEST_PROMPT_BUCKET, bucket
from specjax.engine.prefixes import CachedPrefix

logger = logging.getLogger(__name__)

SHORTEST_PREFIX = 16  # Copying a shorter one costs about as much as reading it.
MOST_TEXTS = 64  # This bounds the time of a search, however small the model is.


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    text: list[int]
    prefixes: CachedPrefix
    size: int  # In bytes.


class PrefixCache:
    """Holds up to `budget` bytes, and evicts the least recently used text. It is thread-safe.

    Attributes:
        reused_tokens: How many prompt tokens it has saved from being read.
    """

    def __init__(self, runner: ModelRunner, budget: int) -> None:
        # Its keys are token ids, which say nothing of a speech model's audio.
        self._runner, self.budget = runner, budget if runner.resumable and not runner.speech else 0
        self._whole_only = any(model.is_encoder_decoder for model in runner.resumable)
        self._entries: list[_Entry] = []
        self._longest: int | None = None  # It is set once a text has been too long for the budget.
        self._lock = threading.RLock()
        self.reused_tokens = 0

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return sum(entry.size for entry in self._entries)

    def saves_work(self, prompts: Sequence[list[int]]) -> bool:
        """Returns whether these prompts are better prefilled one by one, through this cache.

        That is so if one starts like a kept text or like another of them, or if the drafter reads
        hidden states, which a batch's state does not hold for later prompts.
        """
        ordered = sorted(prompts)
        with self._lock:
            if any(map(self._best, prompts)) or any(map(self._shared, ordered, ordered[1:])):
                return True
        needs_hidden = bool(self._runner.hidden_layers) and not self._whole_only
        return needs_hidden and any(map(self._shared, prompts, prompts))

    def find(self, prompt: list[int], slots: int) -> tuple[CachedPrefix, int]:
        """Returns the longest prefix of a prompt, padded to `slots`, and its length; or nothing."""
        with self._lock:
            if (entry := self._best(prompt)) is None:
                return (), 0
            self._entries = [*(one for one in self._entries if one is not entry), entry]
            shared = self._shared(entry.text, prompt)
            self.reused_tokens += shared
        # A decoder's cache leaves out the prompt's last token, which is the first round's root.
        return self._runner.cut(entry.prefixes, min(shared, len(prompt) - 1), slots), shared

    def keep_prompt(self, prompt: list[int], prefixes: CachedPrefix) -> None:
        """Keeps what the models have made of a whole prompt."""
        self._keep(prompt, lambda slots: self._runner.cut(prefixes, slots, slots))

    def keep_row(self, text: list[int], state: State, slot: int) -> None:
        """Keeps a finished row's prompt and output, where a KV cache is all that is needed."""
        if not (self._whole_only or self._runner.hidden_layers):
            self._keep(text, lambda slots: self._runner.snapshot(state, slot, slots))

    def _keep(self, text: list[int], copy: Callable[[int], CachedPrefix]) -> None:
        with self._lock:
            text = text if self._whole_only else text[: self._longest]
            if self._longest is not None and len(text) > self._longest:
                return
            if not self._shared(text, text) or any(
                self._covers(e.text, text) for e in self._entries
            ):
                return
            slots = bucket(len(text), SHORTEST_PROMPT_BUCKET)
            if (size := weight_bytes(prefixes := copy(slots))) > self.budget:
                del prefixes
                self._shorten(slots, size)
                self._keep(text, copy)
                return
            others = (entry for entry in self._entries if not self._covers(text, entry.text))
            self._entries = [*others, _Entry(text, prefixes, size)]
            while self.size > self.budget or len(self._entries) > MOST_TEXTS:
                self._entries = self._entries[1:]

    def _shorten(self, slots: int, size: int) -> None:
        if self._longest is None:
            logger.warning(
                "A text is too long to be kept whole for later prompts; "
                "that needs a prefix cache of %d MB (--prefix-cache-mb)",
                math.ceil(size / 2**20),
            )
        self._longest = slots // 2 if slots > SHORTEST_PROMPT_BUCKET else 0

    def _best(self, prompt: list[int]) -> _Entry | None:
        useful = [entry for entry in self._entries if self._shared(entry.text, prompt)]
        return max(useful, key=lambda entry: self._shared(entry.text, prompt), default=None)

    def _covers(self, text: list[int], other: list[int]) -> bool:
        return self._shared(text, other) == len(other)

    def _shared(self, text: list[int], other: list[int]) -> int:
        """Returns how many tokens of one text need not be read, given the other."""
        if not self.budget:
            return 0
        if self._whole_only:  # An encoder reads both ways.
            return len(text) * (text == other)
        pairs = enumerate(zip(text, other, strict=False))
        count = next((at for at, (a, b) in pairs if a != b), min(len(text), len(other)))
        return count if count >= SHORTEST_PREFIX else 0
