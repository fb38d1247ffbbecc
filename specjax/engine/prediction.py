"""Predicted Outputs: drafts from a text that the caller expects the output to resemble."""

from collections.abc import Sequence

import numpy as np

LONGEST_MATCH = 16  # Longer matches count as this long.
SURE_MATCH = 3  # A shorter one is often chance. Being near the last place counts as one token.
NEAR = 32
TOKENS_PER_MATCH = 2  # A match of n tokens drafts this many times n.


class Prediction:
    """Follows an output through its prediction, and finds its place again after a change.

    Attributes:
        tokens: The predicted ids.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = np.array(tokens, np.int32)
        # Entry j is how many of the output's last tokens also end just before the prediction's j.
        self._match = np.zeros(len(tokens) + 1, np.int32)
        self._match[0] = LONGEST_MATCH  # Both start here.
        self._place, self._score = 0, LONGEST_MATCH
        self._appeared = np.zeros(len(tokens), bool)
        self._unmatched = 0  # The output's tokens since it last had a sure place.

    @property
    def accepted(self) -> int:
        """How many predicted tokens have appeared in the output, in runs too long for chance."""
        return int(self._appeared.sum())

    def add(self, tokens: Sequence[int]) -> None:
        """Takes the output's next tokens."""
        for token in tokens:
            self._match[1:] = np.where(self.tokens == token, self._match[:-1] + 1, 0)
            self._match[0] = 0
            distance = np.abs(np.arange(len(self._match)) - self._place)
            scores = np.minimum(self._match, LONGEST_MATCH) + (distance <= NEAR)
            best = int(np.argmax(scores - distance / len(distance)))  # Among equals, the nearest.
            self._score, self._unmatched = int(scores[best]), self._unmatched + 1
            if self._score >= SURE_MATCH:
                self._appeared[best - min(int(self._match[best]), self._unmatched) : best] = True
                self._place, self._unmatched = best, 0

    def draft(self) -> list[int]:
        """Returns the tokens that should come next, or none while the place is lost."""
        count = TOKENS_PER_MATCH * self._score * (self._score >= SURE_MATCH)
        return self.tokens[self._place : self._place + count].tolist()
