"""The standard draft: a chain of tokens that a predictor generates autoregressively."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Draft, History, Model, Sampling, Tokens, Turn, distribution, draw, rows
from specjax.core.sampling import greedy_choice, penalise, soft_distribution
from specjax.drafters.acceptance import acceptance_log_probs
from specjax.drafters.model import ModelPredictor
from specjax.drafters.predictor import PredictorDrafter, predictor_traits
from specjax.drafters.stepping import repeat, set_column
from specjax.drafters.vocabularies import SharedIds


class _Carry(NamedTuple):
    active: jax.Array  # [B] bool, the rows that are still drafting
    top_prob: jax.Array  # [B], the product of the top probabilities of the steps so far
    last: jax.Array  # [B], the input token of the next step
    history: History  # It includes the draft so far, which the penalties count.
    draft: Draft
    state: Any


class ChainDrafter(PredictorDrafter):
    """Drafts a chain of up to `k` tokens, sampled with the target's own settings.

    This is the drafter of Leviathan et al. (2023) and Chen et al. (2023). It reports the q that
    each token was drawn from, so any exact verifier preserves the target's distribution. Beyond
    those papers, a row may stop drafting early. On a CPU, the steps that no row takes are not run.

    Attributes:
        predictor: The source of the draft's logits.
        k: The maximum draft length.
        confidence: A row stops once the product of the predictor's top probabilities falls below
            this, or that of its own estimates of acceptance if it has any. At 0, it stops where
            the turn's `budget` says, if there is one.
    """

    k: int = struct.field(pytree_node=False)
    confidence: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def of(cls, model: Model, k: int, vocab_size: int) -> Self:
        """Builds a drafter from a draft model that shares the target's tokenizer.

        Args:
            model: The draft model.
            k: The maximum draft length.
            vocab_size: The target's number of logits, which padding may make unlike the draft's.

        Returns:
            A drafter whose predictor is a `ModelPredictor` of `model`.
        """
        return cls(ModelPredictor(model, SharedIds(model.vocab_size, vocab_size)), k)

    @property
    def size(self) -> int:
        return self.k

    @property
    def budgeted_steps(self) -> int:
        return self.k

    @property
    def replayable(self) -> bool:
        """Other predictors than a plain draft model depend on where the draft began."""
        predictor = self.predictor
        if type(predictor) is not ModelPredictor or self.confidence:
            return False
        return isinstance(predictor.vocabulary, SharedIds)

    def with_depth(self, k: int) -> Self:
        """Returns the same drafter with chains of up to `k` tokens."""
        return self.replace(k=k)

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        """Returns a chain with `tokens` [B, k] for the running rows, and the predictor's state."""
        # q is left out in two cases. A greedy q is one-hot, which the loop can fill in. A coupled
        # verifier never reads q, and a draft under a budget is often empty, so writing its zeros
        # would waste time.
        needs_q = not turn.sampling.all_greedy and (turn.budget is None or not turn.coupled)
        estimate = predictor_traits(self.predictor).acceptance

        def draw_one(at: jax.Array, carry: _Carry) -> _Carry:
            active, top_prob, last, history, draft, state = carry
            logits, state, cache = self.predictor.extend(
                state, turn.replace(cache=draft.cache), Tokens(last[:, None], 1 * active), at
            )
            token, q, usable = _next_token(logits, turn.sampling, history, turn.keys[:, at])
            active &= usable
            shown = None
            if draft.token_probs is not None:
                soft = soft_distribution(penalise(logits, turn.sampling, history), turn.sampling)
                shown = set_column(draft.token_probs, at, rows.pick(soft[:, 0], token))
            history = history.append(Tokens(token[:, None], 1 * active))
            draft = Draft(
                set_column(draft.tokens, at, token),
                set_column(draft.probs, at, q) if needs_q else None,
                draft.length + active,
                cache=cache,
                token_probs=shown,
            )
            # The token that ends the chain is kept, because a decision to drop a sampled token that
            # depended on its value would bias the output.
            if self.confidence:
                top_prob *= estimate(state) if estimate else jax.nn.softmax(logits[:, 0]).max(-1)
                active &= top_prob >= self.confidence
            elif turn.budget is not None and not turn.straight_line:
                top_prob *= (
                    estimate(state)
                    if estimate
                    else jnp.exp(acceptance_log_probs(turn, at, logits)[:, 0].max(-1))
                )
                active &= ~(top_prob < turn.budget.floor[at])
            return _Carry(active, top_prob, token, history, draft, state)

        batch, history = len(turn.running), turn.history
        max_steps = self.k if turn.budget is None else turn.budget.most
        empty = Draft(
            jnp.zeros((batch, self.k), jnp.int32),
            jnp.zeros((batch, self.k, turn.target.vocab_size), jnp.float32) if needs_q else None,
            jnp.zeros(batch, jnp.int32),
            cache=turn.cache,
            token_probs=jnp.zeros((batch, self.k)) if turn.sampling.details else None,
        )
        done = repeat(
            turn,
            min(self.k, max_steps) if rows.is_static(max_steps) else jnp.minimum(self.k, max_steps),
            draw_one,
            lambda carry: carry.active.any(),
            _Carry(turn.running, jnp.ones(batch), history.tokens.last, history, empty, state),
        )
        return done.draft, done.state


def _next_token(
    logits: jax.Array, sampling: Sampling, history: History, keys: jax.Array
) -> tuple[jax.Array, Any, jax.Array]:
    """Draws from logits [B, 1, V]. Returns the token, its q, and whether the logits were usable."""
    if sampling.all_greedy:
        best, top = greedy_choice(penalise(logits.astype(jnp.float32), sampling, history)[:, 0])
        return best, None, jnp.isfinite(top)
    probs, usable = distribution(logits, sampling, history)
    return jax.vmap(draw)(keys, probs[:, 0]), probs[:, 0], usable[:, 0]
