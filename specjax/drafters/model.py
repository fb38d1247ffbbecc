"""Drafting with a smaller model that shares the target's tokenizer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import rows
from specjax.core.protocols import Model
from specjax.core.records import Draft, History, Outcome, Prefill, Tokens
from specjax.core.sampling import Sampling, distribution, draw


class ModelDrafterState(struct.PyTreeNode):
    cache: Any
    # [B, 2], the committed tokens that the cache lacks: the root, and before it, after a full
    # accept, the last drafted token, which was drawn but never read.
    unread: Tokens
    cached: jax.Array  # [B] int32, tokens in the cache


class ModelDrafter(struct.PyTreeNode):
    """Draws a chain of `k` tokens from `model`, under the target's own sampling settings.

    A row's draft ends early where the model's logits are not finite or its context is full.
    """

    model: Model
    k: int = struct.field(pytree_node=False)
    vocab_size: int = struct.field(
        pytree_node=False
    )  # The target's, which may be padded otherwise.

    @property
    def size(self) -> int:
        return self.k

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return ()

    def init(self, prompt: Tokens, target: Prefill, room: int) -> ModelDrafterState:
        prefill = self.model.prefill(self._readable(prompt), room)
        return ModelDrafterState(
            prefill.cache, _single(prefill.context.last), jnp.maximum(prefill.context.length - 1, 0)
        )

    def propose(
        self, state: ModelDrafterState, keys: jax.Array, history: History, sampling: Sampling
    ) -> tuple[Draft, ModelDrafterState]:
        # Every step has two slots, so that one compiled step also serves to catch up.
        def draft_one(carry: tuple, keys: jax.Array) -> tuple[tuple, tuple]:
            cache, offset, unread, history = carry
            output, cache = self.model.extend(cache, self._readable(unread), offset)
            logits = self._aligned(rows.take(output.logits, unread.length[:, None] - 1))
            probs, usable = distribution(logits, sampling, history)
            token = jax.vmap(draw)(keys, probs[:, 0])
            offset += unread.length
            # Known before the draw: dropping a token for what it is would bias the output.
            valid = usable[:, 0] & (state.cached + offset <= self.model.context_length)
            drawn = _single(token).replace(length=jnp.minimum(unread.length, 1))
            return (cache, offset, drawn, history.append(drawn)), (token, probs[:, 0], valid)

        step_keys = jax.vmap(lambda key: jax.random.split(key, self.k), out_axes=1)(keys)
        carry = (state.cache, jnp.zeros_like(state.cached), state.unread, history)
        (cache, *_), steps = lax.scan(draft_one, carry, step_keys)
        tokens, probs, valid = (array.swapaxes(0, 1) for array in steps)
        return Draft(tokens, probs, rows.first_true(~valid)), state.replace(cache=cache)

    def update(self, state: ModelDrafterState, outcome: Outcome) -> ModelDrafterState:
        emitted = outcome.emitted
        read = jnp.clip(
            emitted.length - 1, 0, self.k - 1
        )  # Accepted tokens that the model has read.
        count = jnp.where(emitted.length > 0, state.unread.length + read, 0)
        unread = Tokens(
            rows.take(emitted.ids, read[:, None] + jnp.arange(2)), emitted.length - read
        )
        return ModelDrafterState(
            self.model.commit(state.cache, count), unread, state.cached + count
        )

    def _readable(self, tokens: Tokens) -> Tokens:
        """Id 0 stands in for the target's ids that this model lacks."""
        return tokens.replace(ids=jnp.where(tokens.ids < self.model.vocab_size, tokens.ids, 0))

    def _aligned(self, logits: jax.Array) -> jax.Array:
        """Logits over the target's vocabulary, with no chance for ids that this model lacks."""
        missing = max(0, self.vocab_size - logits.shape[-1])
        padding = ((0, 0), (0, 0), (0, missing))
        return jnp.pad(logits[..., : self.vocab_size], padding, constant_values=-jnp.inf)


def _single(token: jax.Array) -> Tokens:
    return Tokens(jnp.stack([token, token], axis=1), jnp.ones_like(token))
