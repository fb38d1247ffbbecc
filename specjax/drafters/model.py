"""The predictor for a separate draft model, which has a KV cache of its own."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import Model, Outcome, Prefill, Tokens, Tree, Turn, rows
from specjax.core.traits import model_traits
from specjax.drafters.predictor import StateWithCache
from specjax.drafters.vocabularies import MAX_PIECES, Vocabulary

Owner = TypeVar("Owner")
CATCH_UP_SLOTS = 12  # A draft model that sat out some rounds reads this many tokens in a pass.


class ModelState(StateWithCache):
    """A draft model's KV cache, and how far it has got in each row's text.

    Attributes:
        cache: The draft model's KV cache.
        text: The committed tokens, in the draft model's ids. Beyond its length, each row holds the
            drafted chain that the model has processed in this round.
        cached: [B] int32, the number of tokens committed to the cache. It never counts the last
            token of the text.
        computed: [B] int32, which is `cached` plus the pending tokens that directly follow them.
        spare: [B] int32, the number of tokens that the text may still gain beyond the vocabulary's
            `stretch`. The buffer's size is not used as the limit, because it depends on the other
            rows.
    """

    cache: Any
    text: Tokens
    cached: jax.Array
    computed: jax.Array
    spare: jax.Array


class ModelPredictor(struct.PyTreeNode):
    """Predicts with a draft model.

    The model's KV cache can lag behind the committed text: for example, it has not processed the
    last token of a fully accepted chain. The first step of each draft catches up on such tokens.

    Attributes:
        model: The draft model.
        vocabulary: The mapping between the target's token ids and the model's.
        slots: The number of tokens that a catch-up pass can process. A chain misses at most one
            token, so with two slots it needs no extra pass. Give more slots to a drafter that can
            fall further behind. A chain with two slots, and any straight-line round, makes only one
            such pass in a round, and drafts nothing for a row until it has caught up.
    """

    model: Model
    vocabulary: Vocabulary
    slots: int = struct.field(pytree_node=False, default=2)
    hidden_layers = ()

    def init(self, prompt: Tokens, target: Prefill, room: int) -> ModelState:
        """Prefills the draft model on the prompts. See `Predictor.init`."""
        room = room * self.vocabulary.stretch + MAX_PIECES
        prefill = self.model.prefill(
            self.vocabulary.translate_prompt(prompt.for_draft(target)), room
        )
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
        """Runs the model on the nodes, after catching up at offset 0. See `Predictor.extend`."""
        (batch, count), text, first = nodes.ids.shape, state.text, offset == 0
        slots = max(count, self.slots if tree is None else min(self.slots, tree.depth.shape[1]))
        if rows.is_static(offset) and not first:
            slots = count
        draft_ids = jnp.pad(self.vocabulary.to_draft_ids(nodes.ids), ((0, 0), (0, slots - count)))
        at = text.length - 1 + offset
        fits = (text.length > 0) & (at < self.model.context_length)
        length = jnp.where(fits, nodes.length, 0)
        # A straight-line pass costs the same however many rows use it, so the rows that want no
        # draft catch up too.
        catches_up = fits if turn.straight_line else length > 0
        uncached = jnp.where(first & catches_up, text.length - state.cached, 0)
        # A loop adds about 4% to each step of a small model, even if it runs only once.
        loops = (self.slots > 2 or tree is not None) and not turn.straight_line
        passes = jnp.maximum(1, -(-uncached.max() // slots)) if loops else 1
        length = jnp.where(uncached > passes * slots, 0, length)

        # Rows with fewer tokens to catch up on start later, so that all end in the last pass.
        def one_pass(index: jax.Array | int, carry: tuple) -> tuple:
            cache, cached, _ = carry
            later = (passes - 1 - index) * slots
            missed = jnp.clip(uncached - (cached - state.cached) - later, 0, slots)
            backlog = rows.take(text.ids, cached[:, None] + jnp.arange(slots))
            tokens = Tokens(jnp.where(first, backlog, draft_ids), jnp.where(first, missed, length))
            wanted = jnp.where(first, missed[:, None] - 1, jnp.arange(count))
            logits, cache = self.logits_at(wanted, cache, tokens, offset, tree)
            done = jnp.minimum(missed, text.length - 1 - cached).clip(0)  # The root stays pending.
            return self.model.commit(cache, done), cached + done, logits

        logits = jnp.zeros((batch, count, self.model.vocab_size), jnp.float32)
        carry = (state.cache, state.cached, logits)
        cache, cached, logits = (
            lax.fori_loop(0, passes, one_pass, carry) if loops else one_pass(0, carry)
        )

        chained = (length > 0) & (first | (tree is None))
        ids = rows.write(text.ids, at, draft_ids, (chained & ~first).astype(jnp.int32))
        computed = jnp.where(chained, at + 1, jnp.where(first, cached, state.computed))
        logits = jnp.where((length > 0)[:, None, None], logits, jnp.nan)
        state = ModelState(cache, text.replace(ids=ids), cached, computed, state.spare)
        return self.vocabulary.target_logits(logits), state, turn.cache

    def logits_at(self, positions: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        """Calls `model.extend`. Returns the logits at `positions` [B, n] and the cache."""
        model: Any = self.model
        if model_traits(model).takes_only:  # The head is much of a small model.
            output, cache = model.extend(*arguments, only=positions)
            return output.logits, cache
        output, cache = model.extend(*arguments)
        return rows.take(output.logits, positions), cache

    def update(self, state: ModelState, outcome: Outcome) -> ModelState:
        """Appends the emitted tokens to the text, and commits the cache entries that match them."""
        max_new = state.spare + self.vocabulary.stretch * outcome.emitted.length
        text, new = state.text, self.vocabulary.translate(outcome.emitted, max_new)
        guessed = rows.take(text.ids, text.length[:, None] + jnp.arange(new.ids.shape[1]))
        matched = text.length + rows.first_true(guessed != new.ids)
        text = Tokens(
            rows.write(text.ids, text.length, new.ids, new.length), text.length + new.length
        )
        cached = jnp.minimum(jnp.minimum(matched, state.computed), text.length - 1).clip(
            state.cached
        )
        cache = self.model.commit(state.cache, cached - state.cached)
        return ModelState(cache, text, cached, cached, max_new - new.length)


def with_catch_up(drafter: Owner) -> Owner:
    """Returns the drafter with draft models that catch up at once after sitting out a hint."""

    def widened(node: Any) -> Any:
        is_slow = isinstance(node, ModelPredictor) and node.slots < CATCH_UP_SLOTS
        return node.replace(slots=CATCH_UP_SLOTS) if is_slow else node

    return jax.tree.map(widened, drafter, is_leaf=ModelPredictor.__instancecheck__)
