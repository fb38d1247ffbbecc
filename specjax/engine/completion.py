"""What a request gave."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from specjax.core import Origin
from specjax.errors import InputError

FinishReason = Literal["eos", "stop", "length", "error"]
FAILED = "Prompt %r failed: the target's logits are not finite"


@dataclasses.dataclass(frozen=True)
class Round:
    """Counts stop at the output's last token: what was drafted beyond it is left out."""

    drafted: int
    accepted: int
    rejected: bool


@dataclasses.dataclass(frozen=True)
class Completion:
    id: str | int
    text: str  # The new text, without the end token or stop string.
    tokens: list[int]  # The new ids, through the end token or the one that completed the stop.
    finish_reason: FinishReason  # "error": the target's logits were not finite.
    logprobs: list[float]  # The target's, before penalties, temperature and filters.
    origins: list[Origin]
    rejected_tokens: list[int | None]  # What the draft had proposed in place of each correction.
    by_round: list[Round]

    @property
    def rounds(self) -> int:
        return len(self.by_round)

    @property
    def drafted(self) -> int:
        return sum(r.drafted for r in self.by_round)

    @property
    def accepted(self) -> int:
        return sum(r.accepted for r in self.by_round)

    @property
    def acceptance_rate(self) -> float | None:
        """Accepted over tested tokens, which estimates α (accepted / drafted is smaller)."""
        tested = self.accepted + sum(r.rejected for r in self.by_round)
        return self.accepted / tested if tested else None


def all_sound(completions: Iterable[Completion]) -> list[Completion]:
    """For work that has no use for the rest once a row has failed."""
    sound = []
    for completion in completions:
        if completion.finish_reason == "error":
            raise InputError(FAILED % (completion.id,))
        sound.append(completion)
    return sound


def split_into_rounds(origins: list[Origin], drafted: list[int]) -> list[Round]:
    """A round ends with the target's own token, unless the output ended first."""
    rounds, accepted = [], 0
    for origin, size in zip(origins, drafted, strict=True):
        if origin == Origin.ACCEPTED:
            accepted += 1
        else:
            rounds.append(Round(size, accepted, origin == Origin.CORRECTED))
            accepted = 0
    return [*rounds, Round(accepted, accepted, False)] if accepted else rounds
