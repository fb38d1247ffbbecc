"""The three interfaces of a round. Implement one to bring your own model, drafter or verifier.

Models and drafters are pytrees, so that their weights enter `jax.jit` as arguments. Their caches
and states are opaque to the loop. Optional members are listed in `specjax.core.traits`.
"""

from typing import Any, Protocol, Self

import jax
import numpy as np
from flax import struct

from specjax.core.records import Draft, History, Outcome, Output, Prefill, Tokens, Tree, Verdict
from specjax.core.sampling import Sampling


class Model(Protocol):
    """A language model with a KV cache, as a target or a draft.

    Between rounds, the cache holds every committed token but the last, which is the next root.
    """

    @property
    def vocab_size(self) -> int:
        """V, the number of logits."""

    @property
    def context_length(self) -> int:
        """The most tokens in the decoder's sequence, and in an encoder's."""

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the prompt, or its audio, goes to an encoder and not to the decoder."""

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        """Reads prompts into a new cache.

        Args:
            prompt: The prompts [B, T].
            room: How many more slots the cache needs after those T.
            hidden_layers: The hidden states to return. Layer i is the input of layer i, and -1 is
                the input of the head.

        Returns:
            The cache, the decoder's tokens so far, and the hidden states [B, T, width].
        """

    def extend(
        self,
        cache: Any,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[Output, Any]:
        """Scores some nodes of the block that follows the committed tokens.

        Args:
            cache: The cache from `prefill` or `commit`, or from this block's earlier nodes.
            tokens: The nodes' tokens [B, n].
            offset: The index, within the block, of the first of these nodes.
            tree: The shape of the whole block. Without one, the block is a chain.
            hidden_layers: As in `prefill`.

        Returns:
            The logits [B, n, V] and hidden states, and the cache. Its new entries are pending.
        """

    def commit(self, cache: Any, count: jax.Array, path: jax.Array | None = None) -> Any:
        """Keeps some pending nodes, and forgets the rest.

        Args:
            cache: The cache from `extend`.
            count: How many nodes [B] to keep.
            path: In a tree, the nodes [B, K + 1] from the root down; the first `count` are kept.

        Returns:
            The cache, with no pending entries.
        """


class DraftBudget(struct.PyTreeNode):
    """How much of a draft is wanted. A drafter that takes steps can skip the rest of them."""

    most: jax.Array | int  # The most tokens. In a straight-line round it is an int.
    # [N]: a chain goes on after its token i only if it is this likely to be accepted so far.
    floor: jax.Array


class Turn(struct.PyTreeNode):
    """What a drafter is given in each round."""

    history: History
    sampling: Sampling
    running: jax.Array  # [B] bool: the rows that want a draft
    keys: jax.Array  # [B, N]: draw the token that lies i + 1 places after the root with key i
    target: Model
    cache: Any  # the target's
    # If true, the verifier draws with these same keys. Otherwise they are new in every round.
    coupled: bool = struct.field(pytree_node=False, default=False)
    budget: DraftBudget | None = None
    # If true, take a fixed number of steps, and mask the rows that want none.
    straight_line: bool = struct.field(pytree_node=False, default=False)


class Drafter(Protocol):
    """Proposes tokens for the target to verify. Whatever it proposes, the output stays exact."""

    @property
    def size(self) -> int:
        """N, the most tokens in a draft."""

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        """The target's hidden states that this drafter reads, numbered as in `Model.prefill`."""

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        """Starts on new prompts.

        Args:
            prompt: The prompts [B, T].
            target: What the target made of them.
            room: How many tokens each row may grow by.

        Returns:
            The drafter's state, which may be any pytree.
        """

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        """Returns a draft of up to N tokens after the history's last token, and the new state."""

    def update(self, state: Any, outcome: Outcome) -> Any:
        """Returns the state for the next round, given what this round has accepted."""


class AdaptiveDrafter(Drafter, Protocol):
    """Cuts another drafter's drafts to the size that pays best, from measured costs.

    The host sets three fields of its state: `costs`; `forced`, a size for every draft or -1; and
    `unread` [B], the rows that must draft nothing, as their draft model has not read the prompt.
    """

    @property
    def inner(self) -> Drafter:
        """The drafter whose drafts are cut."""

    @property
    def costs(self) -> jax.Array | None:
        """[2, N + 1]: a round's time by its draft's size, if one row runs and if all do."""

    def is_useless(self, costs: np.ndarray) -> bool:
        """Returns whether its drafts have failed too often lately for any size to pay."""

    def pays_under_load(self, costs: np.ndarray, rows: int, batch: int) -> bool:
        """Returns whether some size would gain enough, with so many rows of a batch running."""

    def width(self, batch: int) -> int:
        """Returns the most tokens that a CPU drafts for each row of such a batch."""

    def step_choices(self, batch: int) -> list[int]:
        """Returns the numbers of draft steps that get a straight-line program each."""

    def best_steps(self, state: Any, batch: int) -> jax.Array:
        """Returns the one of `step_choices` that is expected to give the most tokens a second."""

    def with_steps(self, steps: int) -> Self:
        """Returns a drafter that takes so many steps in each straight-line round."""


class Verifier(Protocol):
    """An acceptance rule. It is exact if the tokens that it emits are distributed as p."""

    def __hash__(self) -> int:
        """A verifier is a static argument of the compiled loop. Any function will do."""

    def __call__(self, key: jax.Array, draft: Draft, target_probs: jax.Array, /) -> Verdict:
        """Judges the draft of one row, so no array has the axis B.

        Args:
            key: A PRNG key, or N + 1 of them if the verifier is coupled.
            draft: The tokens [N], and the distributions q [N, V] that they were drawn from.
            target_probs: The target's distribution p [N + 1, V] after each node.

        Returns:
            How many drafted tokens are accepted, and the target's own token that follows them.
        """
