"""Suffix decoding: drafts are copied from the outputs of earlier requests."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Draft, Outcome, Prefill, Tokens, Turn, rows, verify_gumbel
from specjax.drafters.lookup import LONGEST_MATCH, LookupDrafter

CAPACITY = 2**18  # In tokens. Each takes 20 bytes, with its entries in the index.
ORDERS = (2, 4, 8, LONGEST_MATCH)  # The lengths of the suffixes that are indexed.
_MULTIPLIERS = np.cumprod(np.full(LONGEST_MATCH, 0x9E3779B1, np.uint32), dtype=np.uint32)


class SuffixDrafter(struct.PyTreeNode):
    """Finds the text's last tokens in an earlier output, and drafts what followed them there.

    It also searches the request's own text, as `LookupDrafter` does, and the longer match wins. The
    draft is deterministic, so any exact verifier preserves the target's distribution.

    This is SuffixDecoding (Oliaro et al., 2024, arXiv 2411.04975), with a hash index in place of
    its suffix tree, so that drafting stays on the device. Of several continuations it therefore
    takes the latest, and not the most frequent.

    Attributes:
        outputs: [C] int32, a ring of the latest outputs, with -1 after each.
        index: [len(ORDERS), C] int32, the place that last followed a suffix with each hash. An
            entry may be stale, or another suffix's, so the tokens are always compared.
        end: The place in the ring for the next output.
        lookup: Searches the request's own text, and sets the draft's length.
    """

    outputs: jax.Array
    index: jax.Array
    end: jax.Array
    lookup: LookupDrafter
    hidden_layers = ()
    often_empty = True
    verifier = verify_gumbel  # So that a seed gives the same text whatever came before.

    @classmethod
    def of(cls, size: int, capacity: int = CAPACITY) -> Self:
        """Builds a drafter of up to `size` tokens, which will keep the last `capacity` of them."""
        outputs, index = (
            np.full(capacity, -1, np.int32),
            np.zeros((len(ORDERS), capacity), np.int32),
        )
        empty: Any = (outputs, index, np.int32(0), LookupDrafter(size))
        return jax.device_put(cls(*empty))

    @property
    def size(self) -> int:
        return self.lookup.size

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Tokens:
        return self.lookup.init(prompt, target, room)

    def propose(self, prompt: Tokens, turn: Turn) -> tuple[Draft, Tokens]:
        """Returns a chain with `tokens` [B, size], empty in rows with no match, and the state."""
        text, capacity, back = turn.history.tokens, self.outputs.size, 1 + jnp.arange(LONGEST_MATCH)
        places = text.length[:, None] - back
        recent = jnp.where(places >= 0, rows.take(text.ids, places), -2)
        found = self.index[jnp.arange(len(ORDERS)), _hashes(recent) % capacity]
        earlier = self.outputs[(found[..., None] - back) % capacity]
        matches = rows.first_true(earlier != recent[:, None])
        start = rows.pick(found, jnp.argmax(matches, axis=1))
        tokens = self.outputs[(start[:, None] + jnp.arange(self.size)) % capacity]
        copied, (own, _) = (
            self.lookup.draft_of(tokens, matches.max(1)),
            self.lookup.propose(prompt, turn),
        )
        tokens = jnp.where((copied.length >= own.length)[:, None], copied.tokens, own.tokens)
        return Draft(tokens, None, jnp.maximum(copied.length, own.length)), prompt

    def update(self, state: Tokens, outcome: Outcome) -> Tokens:
        return state

    def remember_output(self, context: Sequence[int], output: Sequence[int]) -> Self:
        """Returns a drafter that also has this output, after the last tokens of its context."""
        outputs, index, capacity = np.array(self.outputs), np.array(self.index), self.outputs.size
        text = np.array([*context[-LONGEST_MATCH:], *output, -1][-capacity:])
        places = (int(self.end) + np.arange(len(text))) % capacity
        outputs[places] = text
        drafted = places[-1 - len(output) : -1]
        recent = outputs[(drafted[:, None] - 1 - np.arange(LONGEST_MATCH)) % capacity]
        index[np.arange(len(ORDERS)), _hashes(recent) % capacity] = drafted[:, None]
        outputs, index, end = jax.device_put(
            (outputs, index, np.int32((places[-1] + 1) % capacity))
        )
        return self.replace(outputs=outputs, index=index, end=end)


def _hashes(recent: Any) -> Any:
    """Turns tokens [..., LONGEST_MATCH], the latest first, into a hash for each of `ORDERS`."""
    sums = (recent.astype(np.uint32) * _MULTIPLIERS).cumsum(-1, dtype=np.uint32)
    hashes = sums[..., np.array(ORDERS) - 1]
    return hashes ^ hashes >> 15
