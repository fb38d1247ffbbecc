"""What chains and trees are drafted from."""

from typing import Any, Protocol

import jax
from flax import struct

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn


class Predictor(Protocol):
    """Gives logits at the nodes of a growing draft. Any predictor goes with any way of growing."""

    @property
    def hidden_layers(self) -> tuple[int, ...]: ...

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any: ...

    def extend(
        self, state: Any, turn: Turn, nodes: Tokens, offset: jax.Array, tree: Tree | None = None
    ) -> tuple[jax.Array, Any, Any]:
        """Logits [B, n, V] at the nodes from `offset` on; its state; and the target's cache.

        Offset 0 begins a draft, with the root alone. NaN says that it cannot predict there.
        """

    def update(self, state: Any, outcome: Outcome) -> Any: ...


class PredictorDrafter(struct.PyTreeNode):
    """A drafter but for `size` and `propose`. Its state is its predictor's."""

    predictor: Predictor

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.predictor.hidden_layers

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        return self.predictor.init(prompt, target, room)

    def update(self, state: Any, outcome: Outcome) -> Any:
        return self.predictor.update(state, outcome)
