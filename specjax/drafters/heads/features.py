"""Drafting as every EAGLE does: a token is read with a feature of the position before it.

That feature comes from the target's hidden states or, inside a draft, is the heads' own output.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specjax.core import Outcome, Prefill, Tokens, Tree, Turn, rows
from specjax.drafters.heads.predictor import HeadsPredictor, committed
from specjax.drafters.predictor import StateWithCache
from specjax.drafters.stepping import set_column
from specjax.drafters.trimmed import PromptHead
from specjax.models.cache import KVCache, Placement


class EagleState(StateWithCache):
    prompt_head: PromptHead | None
    cache: KVCache  # The same tokens as the target's, each with the target's feature before it.
    # [B, M, width]: the feature that goes with the root, and then the heads' output at each node.
    features: jax.Array


class FeaturePredictor(HeadsPredictor):
    """A base for heads that have `features(hidden)`. A subclass adds the first four methods."""

    heads: Any

    def empty(
        self, prompt: Tokens, target: Prefill, slots: int
    ) -> tuple[PromptHead | None, KVCache]:
        """Returns the LM head's rows for the prompts, and an empty KV cache."""
        raise NotImplementedError

    def run(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> tuple[jax.Array, KVCache]:
        """Returns the output [B, N, width] for tokens and their features, and the cache."""
        raise NotImplementedError

    def remember(
        self, cache: KVCache, ids: jax.Array, features: jax.Array, placement: Placement
    ) -> KVCache:
        """Returns the cache that `run` would."""
        raise NotImplementedError

    def logits(self, x: jax.Array, prompt_head: PromptHead | None) -> jax.Array:
        """Returns the logits [B, N, V] for an output of `run`."""
        raise NotImplementedError

    def init(self, prompt: Tokens, target: Prefill, room: int) -> EagleState:
        context = target.context
        batch, width = context.ids.shape
        features = jnp.zeros((batch, 1 + room, self.heads.fuse.outputs))
        state = EagleState(*self.empty(prompt, target, width + room), features)
        cached = context.replace(length=jnp.maximum(context.length - 1, 0))
        return self._commit(state, cached, target.hidden)

    def extend(
        self,
        state: EagleState,
        turn: Turn,
        nodes: Tokens,
        offset: jax.Array,
        tree: Tree | None = None,
    ) -> tuple[jax.Array, EagleState, object]:
        node = jnp.broadcast_to(offset + jnp.arange(nodes.ids.shape[1]), nodes.ids.shape)
        parent = node - 1
        if tree is not None:
            parent = jnp.where(node > 0, rows.take(tree.parents, node - 1), -1)
        placement = state.cache.place(nodes, offset, tree)
        x, cache = self.run(
            state.cache, nodes.ids, rows.take(state.features, parent + 1), placement
        )
        features = lax.dynamic_update_slice_in_dim(state.features, x, offset + 1, axis=1)
        logits = self.logits(x, state.prompt_head)
        return logits, state.replace(cache=cache, features=features), turn.cache

    def update(self, state: EagleState, outcome: Outcome) -> EagleState:
        return self._commit(state, *committed(outcome))

    def _commit(
        self, state: EagleState, tokens: Tokens, hidden: tuple[jax.Array, ...]
    ) -> EagleState:
        """Caches `tokens`, which start with the root. `hidden` are the target's states at each."""
        own = self.heads.features([jnp.where(tokens.mask[..., None], one, 0) for one in hidden])
        before = jnp.concatenate([state.features[:, :1], own], axis=1)
        placement = state.cache.place(tokens, 0, None)
        cache = self.remember(state.cache, tokens.ids, before[:, :-1], placement)
        features = set_column(state.features, 0, rows.take(before, tokens.length))
        return state.replace(cache=cache.commit(tokens.length, None), features=features)
