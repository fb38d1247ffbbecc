"""Predicting with a smaller model that has a cache of its own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import Model, Outcome, Prefill, Tokens, Tree, Turn, row_state, rows
from specjax.drafters.vocabularies import MAX_PIECES, Vocabulary


class ModelState(struct.PyTreeNode):
    cache: Any
    text: Tokens  # The committed tokens in the model's ids; past the length, the chain it has read.
    cached: jax.Array  # [B] int32: tokens committed in the cache, at most all but the last
    read: jax.Array  # [B] int32: those, and the pending ones that follow on from them
    # [B] int32: how far the text may outgrow its `stretch`. The buffer's size would do as a limit,
    # but depends on the other rows.
    spare: jax.Array

    def insert(self, one: Self, row: jax.Array) -> Self:
        rest = row_state.put(self.replace(cache=None), one.replace(cache=None), row)
        return rest.replace(cache=row_state.insert(self.cache, one.cache, row))


class ModelPredictor(struct.PyTreeNode):
    """The first step of a draft also reads what the model has missed, `slots` tokens to a pass.

    A chain misses at most one token, so with two slots catching up takes no pass of its own. Give
    more to one that can miss more. With two, and in any straight-line round, it takes one pass a
    round, and drafts once it is up.
    """

    model: Model
    vocabulary: Vocabulary
    slots: int = struct.field(pytree_node=False, default=2)
    hidden_layers = ()

    def init(self, prompt: Tokens, target: Prefill, room: int) -> ModelState:
        room = room * self.vocabulary.stretch + MAX_PIECES
        prefill = self.model.prefill(self.vocabulary.spell_prompt(prompt), room)
        text = prefill.context.replace(ids=jnp.pad(prefill.context.ids, ((0, 0), (0, room))))
        cached = jnp.maximum(text.length - 1, 0)
        return ModelState(prefill.cache, text, cached, cached, jnp.full_like(cached, MAX_PIECES))

    def extend(
        self,
        state: ModelState,
        turn: Turn,
        nodes: Tokens,
        offset: jax.Array,
        tree: Tree | None = None,
    ) -> tuple[jax.Array, ModelState, Any]:
        (batch, count), text, first = nodes.ids.shape, state.text, offset == 0
        slots = max(count, self.slots if tree is None else min(self.slots, tree.depth.shape[1]))
        if rows.is_static(offset) and not first:
            slots = count
        own = jnp.pad(self.vocabulary.own_ids(nodes.ids), ((0, 0), (0, slots - count)))
        at = text.length - 1 + offset
        fits = (text.length > 0) & (at < self.model.context_length)
        length = jnp.where(fits, nodes.length, 0)
        # A straight-line pass costs the same for all rows, so those that want no draft keep up too.
        reads = fits if turn.straight_line else length > 0
        unread = jnp.where(first & reads, text.length - state.cached, 0)
        # A loop costs a small model some 4% of each step, even if it goes round only once.
        loops = (self.slots > 2 or tree is not None) and not turn.straight_line
        passes = jnp.maximum(1, -(-unread.max() // slots)) if loops else 1
        length = jnp.where(unread > passes * slots, 0, length)

        # Rows with less to read start later, so that all end in the last pass.
        def one_pass(index: jax.Array | int, carry: tuple) -> tuple:
            cache, cached, _ = carry
            later = (passes - 1 - index) * slots
            missed = jnp.clip(unread - (cached - state.cached) - later, 0, slots)
            backlog = rows.take(text.ids, cached[:, None] + jnp.arange(slots))
            tokens = Tokens(jnp.where(first, backlog, own), jnp.where(first, missed, length))
            wanted = jnp.where(first, missed[:, None] - 1, jnp.arange(count))
            logits, cache = self._logits_at(wanted, cache, tokens, offset, tree)
            done = jnp.minimum(missed, text.length - 1 - cached).clip(0)  # The root stays pending.
            return self.model.commit(cache, done), cached + done, logits

        logits = jnp.zeros((batch, count, self.model.vocab_size), jnp.float32)
        carry = (state.cache, state.cached, logits)
        cache, cached, logits = (
            lax.fori_loop(0, passes, one_pass, carry) if loops else one_pass(0, carry)
        )

        chained = (length > 0) & (first | (tree is None))
        ids = rows.write(text.ids, at, own, (chained & ~first).astype(jnp.int32))
        read = jnp.where(chained, at + 1, jnp.where(first, cached, state.read))
        logits = jnp.where((length > 0)[:, None, None], logits, jnp.nan)
        state = ModelState(cache, text.replace(ids=ids), cached, read, state.spare)
        return self.vocabulary.target_logits(logits), state, turn.cache

    def _logits_at(self, places: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        model: Any = self.model
        if getattr(model, "takes_only", False):  # The head is much of a small model.
            output, cache = model.extend(*arguments, only=places)
            return output.logits, cache
        output, cache = model.extend(*arguments)
        return rows.take(output.logits, places), cache

    def update(self, state: ModelState, outcome: Outcome) -> ModelState:
        most = state.spare + self.vocabulary.stretch * outcome.emitted.length
        text, new = state.text, self.vocabulary.spell(outcome.emitted, most)
        guessed = rows.take(text.ids, text.length[:, None] + jnp.arange(new.ids.shape[1]))
        right = text.length + rows.first_true(guessed != new.ids)
        text = Tokens(
            rows.write(text.ids, text.length, new.ids, new.length), text.length + new.length
        )
        cached = jnp.minimum(jnp.minimum(right, state.read), text.length - 1).clip(state.cached)
        cache = self.model.commit(state.cache, cached - state.cached)
        return ModelState(cache, text, cached, cached, most - new.length)
