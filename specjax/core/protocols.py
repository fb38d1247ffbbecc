"""The three interfaces of a round. Implement one to bring your own model, drafter or verifier.

Models and drafters are pytrees, so that their weights enter `jax.jit` as arguments. Between rounds,
a target's cache holds every committed token but the last, which is the next round's root.
"""

from typing import Any, Protocol

import jax

from specjax.core.records import Draft, History, Outcome, Output, Prefill, Tokens, Tree, Verdict
from specjax.core.sampling import Sampling


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int:
        """The most tokens in the decoder's sequence, and in an encoder's."""

    @property
    def is_encoder_decoder(self) -> bool: ...

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        """Reads the prompt into a new cache that has `room` more slots."""

    def extend(
        self,
        cache: Any,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[Output, Any]:
        """Scores `tokens` as the nodes from `offset` on of the block after the committed tokens.

        Without a tree the block is a chain. Its entries stay pending until `commit`. Hidden layer i
        is the input of layer i, and -1 is the input of the head.
        """

    def commit(self, cache: Any, count: jax.Array, path: jax.Array | None = None) -> Any:
        """Keeps the first `count` [B] pending nodes (of `path`, if given) and forgets the rest."""


class Drafter(Protocol):
    @property
    def size(self) -> int:
        """N, the most tokens in a draft."""

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        """The target's hidden states that this drafter reads."""

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        """The drafter's state, for rows that may grow by `room` tokens."""

    def propose(
        self, state: Any, keys: jax.Array, history: History, sampling: Sampling
    ) -> tuple[Draft, Any]:
        """Drafts after the history's last token. `keys` [B] are new in every round."""

    def update(self, state: Any, outcome: Outcome) -> Any: ...


class Verifier(Protocol):
    def __hash__(self) -> int:
        """A verifier is a static argument of the compiled loop. Any function will do."""

    def __call__(self, key: jax.Array, draft: Draft, target_probs: jax.Array) -> Verdict:
        """Judges one row (no array has the axis B), given p [N + 1, V] after each node."""
