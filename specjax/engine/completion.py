"""The result of a request."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from specjax.audio import Segment
from specjax.core import Origin
from specjax.engine.token_details import TokenDetails, TopToken, as_html
from specjax.errors import InputError

FinishReason = Literal["eos", "stop", "length", "error"]
FAILED = "Prompt %r failed: the target's logits are not finite"


@dataclasses.dataclass(frozen=True)
class Round:
    """The counts of one round. They stop at the output's last token.

    Attributes:
        drafted: The tokens that were drafted.
        accepted: How many of them were accepted.
        rejected: Whether the round ended with a rejection.
    """

    drafted: int
    accepted: int
    rejected: bool


@dataclasses.dataclass(frozen=True)
class Completion:
    """The result of one request. Its lists have an entry for each token, except `by_round`.

    Attributes:
        id: The request's id.
        text: The new text, without the end token or the stop string.
        tokens: The new ids, up to and including the end token or the one that completed the stop.
        finish_reason: Why it ended. It is "error" if the target's logits were not finite, or if
            its audio could not be read.
        logprobs: The target's log-probabilities, before any sampling setting is applied.
        origins: Whether each token was accepted, a correction, or a bonus token.
        rejected_tokens: For each correction, what the draft had proposed; otherwise None.
        by_round: The counts of each round.
        seed: The row's own seed. With it, the same prompt alone gives the same tokens again.
        top_logprobs: With the setting of that name, the likeliest tokens at each position.
        details: With the setting `token_details`, each token's. A notebook shows them in colours.
        segments: For speech, the text in timed pieces.
        language: For speech, the code of the language that was given or detected.
        duration: For speech, the recording's seconds.
        error: Why its audio could not be read, if it could not.
        rounds: The number of rounds, which is the number of the target's passes.
        drafted: The number of drafted tokens.
        accepted: The number of drafted tokens that were accepted.
    """

    id: str | int
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[float]
    origins: list[Origin]
    rejected_tokens: list[int | None]
    by_round: list[Round]
    seed: int = 0
    top_logprobs: list[list[TopToken]] | None = None
    details: list[TokenDetails] | None = None
    segments: list[Segment] | None = None
    language: str | None = None
    duration: float | None = None
    error: str | None = None
    # These are fields, and not properties, so that a DataFrame of completions has them.
    rounds: int = dataclasses.field(init=False)
    drafted: int = dataclasses.field(init=False)
    accepted: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rounds", len(self.by_round))
        object.__setattr__(self, "drafted", sum(one.drafted for one in self.by_round))
        object.__setattr__(self, "accepted", sum(one.accepted for one in self.by_round))

    def _repr_html_(self) -> str | None:
        return None if self.details is None else as_html(self.details)

    @property
    def acceptance_rate(self) -> float | None:
        """Accepted over tested tokens, which estimates α; or None if no token was tested."""
        tested = self.accepted + sum(r.rejected for r in self.by_round)
        return self.accepted / tested if tested else None


def all_sound(completions: Iterable[Completion]) -> list[Completion]:
    """Returns the completions, or raises an `InputError` at the first that ended with "error"."""
    sound = []
    for completion in completions:
        if completion.finish_reason == "error":
            raise InputError(completion.error or FAILED % (completion.id,))
        sound.append(completion)
    return sound


def split_into_rounds(origins: list[Origin], drafted: list[int]) -> list[Round]:
    """Groups tokens into rounds. Each ends with the target's own token, or with the output."""
    rounds, accepted = [], 0
    for origin, size in zip(origins, drafted, strict=True):
        if origin == Origin.ACCEPTED:
            accepted += 1
        else:
            rounds.append(Round(size, accepted, origin == Origin.CORRECTED))
            accepted = 0
    return [*rounds, Round(accepted, accepted, False)] if accepted else rounds
