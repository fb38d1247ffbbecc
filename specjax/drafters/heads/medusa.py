"""Medusa (Cai et al., 2024): head i predicts the token i + 1 places after the root.

All heads read the one hidden state that predicted the root. There are two departures from the
paper. It trains a copy of the LM head for each head, whereas here each has a square matrix in front
of the frozen one, so that a round reads the vocabulary once. And it accepts "typical" tokens,
whereas here chains and trees are verified exactly, so the target's distribution is preserved.
"""

import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.typing import DTypeLike

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.losses import DraftLogits, LossTotals
from specjax.drafters.heads.method import HeadsMethod
from specjax.drafters.heads.predictor import (
    HeadsPredictor,
    hidden_after_prefill,
    hidden_after_round,
)
from specjax.drafters.predictor import depths_of
from specjax.drafters.trimmed import PromptHead
from specjax.models.heads import HeadsConfig, NormedHeads
from specjax.models.layers import Linear


class Medusa(NormedHeads):
    """Head i is a residual block and a square matrix, in front of the target's frozen LM head."""

    def __init__(self, config: HeadsConfig, dtype: DTypeLike) -> None:
        super().__init__(config)
        width, heads = config.target.width, range(config.depth)
        square = functools.partial(Linear, dtype, embed=width, features=width)
        self.residual = nnx.List(square(bias=True, gain=0.3) for _ in heads)
        self.output = nnx.List(square() for _ in heads)

    def __call__(self, hidden: Sequence[jax.Array], head: int) -> jax.Array:
        x = self.normed(hidden)
        return self.final_norm(self.output[head](x + jax.nn.silu(self.residual[head](x))))

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Each head starts out close to the target's own."""
        identity = np.eye(self.config.target.width, dtype=np.float32)
        outputs = {f"output.{head}.weight": identity for head in range(self.config.depth)}
        return super().initial_weights(hidden, encoded) | outputs


class MedusaState(struct.PyTreeNode):
    prompt_head: PromptHead
    logits: jax.Array  # [B, depth, V]; NaN in a row where no hidden state precedes the root

    def insert(self, one: Self, row: jax.Array) -> Self:
        return row_state.put(self, one, row)


class MedusaPredictor(HeadsPredictor):
    """Drafts with Medusa heads. They do not see the draft, so nodes of one depth share logits.

    Attributes:
        heads: The trained heads.
        borrowed: The target's LM head.
        depth: How many of the heads are used.
    """

    heads: Medusa
    depth: int = struct.field(pytree_node=False)

    def init(self, prompt: Tokens, target: Prefill, room: int) -> MedusaState:
        state = self._state(self.borrowed.prompt_head(prompt), hidden_after_prefill(target))
        has_hidden = target.context.length[:, None, None] > 1
        return state.replace(logits=jnp.where(has_hidden, state.logits, jnp.nan))

    def extend(
        self,
        state: MedusaState,
        turn: Turn,
        nodes: Tokens,
        offset: jax.Array,
        tree: Tree | None = None,
    ) -> tuple[jax.Array, MedusaState, object]:
        return rows.take(state.logits, depths_of(nodes, offset, tree)), state, turn.cache

    def update(self, state: MedusaState, outcome: Outcome) -> MedusaState:
        return self._state(state.prompt_head, hidden_after_round(outcome))

    def _state(self, prompt_head: PromptHead, hidden: list[jax.Array]) -> MedusaState:
        x = jnp.stack([self.heads(hidden, head) for head in range(self.depth)], axis=1)
        return MedusaState(prompt_head, self.borrowed.logits(x, prompt_head))


def _loss(heads: Medusa, batch: HeadsBatch) -> LossTotals:
    def logits(head: int) -> DraftLogits:
        valid = batch.has_root(head) & (batch.positions > head)
        return batch.draft_logits(heads(batch.root_hidden(head), head), valid)

    return batch.distillation_loss([logits(head) for head in range(heads.config.depth)])


MEDUSA = HeadsMethod(
    build=Medusa,
    loss=_loss,
    predictor=lambda heads, target: MedusaPredictor(heads, target, heads.config.depth),
    depth=4,
    fixed_depth=True,
)
