"""PARD (An et al., 2025): a draft model that was trained to predict K tokens in one pass.

The pass reads the root and K - 1 mask tokens, and each gives the logits of one depth. Drafts are
verified exactly, so the target's distribution is preserved.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.drafters.model import ModelPredictor, ModelState
from specjax.drafters.predictor import depths_of
from specjax.drafters.stepping import at_root


class PardState(struct.PyTreeNode):
    model: ModelState
    logits: jax.Array  # [B, K, V], of this round's pass; NaN in a row that has none

    def insert(self, one: Self, row: jax.Array) -> Self:
        return type(self)(
            self.model.insert(one.model, row), row_state.put(self.logits, one.logits, row)
        )


class PardPredictor(ModelPredictor):
    """Predicts with a PARD model. The same pass catches up on up to `slots` committed tokens.

    Attributes:
        mask_token: The model's placeholder for a token that is not known yet.
        depth: K.
    """

    mask_token: int = struct.field(pytree_node=False, default=0)
    depth: int = struct.field(pytree_node=False, default=1)
    ignores_path = True

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Any:
        model = super().init(prompt, target, room + self.slots + self.depth)
        return PardState(model, jnp.zeros((len(prompt.ids), self.depth, self.model.vocab_size)))

    def extend(
        self, state: Any, turn: Turn, nodes: Tokens, offset: jax.Array, tree: Tree | None = None
    ) -> tuple[jax.Array, Any, Any]:
        state = at_root(offset, lambda old: self._pass(old.model, turn, nodes.length > 0), state)
        logits = rows.take(state.logits, depths_of(nodes, offset, tree))
        return self.vocabulary.target_logits(logits), state, turn.cache

    def update(self, state: Any, outcome: Outcome) -> Any:
        return state.replace(model=super().update(state.model, outcome))

    def _pass(self, state: ModelState, turn: Turn, wanted: jax.Array) -> PardState:
        text = state.text
        fits = (text.length > 0) & (text.length + self.depth <= self.model.context_length)
        # A straight-line pass costs the same however many rows use it, so all of them catch up.
        reads = fits if turn.straight_line else fits & wanted

        def behind(state: ModelState) -> jax.Array:
            return jnp.where(reads, text.length - state.cached, 0)

        def read(state: ModelState, masks: int) -> tuple[jax.Array, ModelState]:
            missed, slot = jnp.minimum(behind(state), self.slots), jnp.arange(self.slots + masks)
            ids = rows.take(text.ids, state.cached[:, None] + slot)
            ids = jnp.where(slot < missed[:, None], ids, self.mask_token)
            tokens = Tokens(ids, jnp.where(reads, missed + masks, 0))
            places = missed[:, None] - 1 + jnp.arange(1 + masks)
            logits, cache = self.logits_at(places, state.cache, tokens)
            computed = state.cached + missed
            cached = jnp.minimum(computed, text.length - 1).clip(state.cached)  # Not the root.
            cache = self.model.commit(cache, cached - state.cached)
            return logits, state.replace(cache=cache, cached=cached, computed=computed)

        if not turn.straight_line:
            state = lax.while_loop(
                lambda state: behind(state).max() > self.slots,
                lambda state: read(state, 0)[1],
                state,
            )
        usable = reads & (behind(state) <= self.slots)
        logits, state = read(state, self.depth - 1)
        return PardState(state, jnp.where(usable[:, None, None], logits, jnp.nan))
