"""A pair of drafters, of which the second drafts for the rows where the first proposes nothing."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from flax import struct

from specjax.core import Draft, Drafter, Outcome, Prefill, Tokens, Turn, Verifier
from specjax.core.traits import depth_of, drafter_traits


class FallbackDrafter(struct.PyTreeNode):
    """Uses the draft of `first` in each row where it has one, and that of `second` elsewhere.

    This is `--draft lookup+MODEL`. Each row carries the q of the drafter that served it, so the
    target's distribution is preserved. On a CPU, a chain or tree drafter takes no step if no row is
    left to it, and its model catches up on the missed tokens when it is next needed.

    Attributes:
        first: A drafter of chains that reads no hidden states, such as `LookupDrafter`.
        second: Any drafter. In its `Turn`, only the rows that are left to it are running.
    """

    first: Drafter
    second: Drafter

    @property
    def size(self) -> int:
        return max(self.first.size, self.second.size)

    @property
    def depth(self) -> int:
        return max(self.first.size, depth_of(self.second))

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.second.hidden_layers

    @property
    def verifier(self) -> Verifier | None:
        return drafter_traits(self.second).verifier

    @property
    def budgeted_steps(self) -> int:
        return drafter_traits(self.second).budgeted_steps

    def init(self, prompt: Tokens, target: Prefill, room: int) -> tuple[Any, Any]:
        """Returns the states of the two drafters."""
        return self.first.init(prompt, target, room), self.second.init(prompt, target, room)

    def propose(self, state: tuple[Any, Any], turn: Turn) -> tuple[Draft, tuple[Any, Any]]:
        """Returns the merged draft, with `tokens` [B, size], and the states of the two drafters."""
        first, first_state = self.first.propose(state[0], turn)
        use_second = first.length == 0
        second, second_state = self.second.propose(
            state[1],
            turn.replace(running=turn.running & use_second, keys=turn.keys[:, : self.second.size]),
        )
        draft = second.replaced_by(first, ~use_second, turn.target.vocab_size)
        return draft, (first_state, second_state)

    def update(self, state: tuple[Any, Any], outcome: Outcome) -> tuple[Any, Any]:
        """Passes the round's outcome to both drafters, whichever of them drafted."""
        return self.first.update(state[0], outcome), self.second.update(state[1], outcome)

    @property
    def remember(self) -> Callable[[tuple[Any, Any]], Self] | None:
        """It remembers whatever `second` does."""
        if (remember := drafter_traits(self.second).remember) is None:
            return None
        return lambda state: self.replace(second=remember(state[1]))

    @property
    def remember_output(self) -> Callable[[Sequence[int], Sequence[int]], Self] | None:
        if (remember := drafter_traits(self.second).remember_output) is None:
            return None
        return lambda context, output: self.replace(second=remember(context, output))
