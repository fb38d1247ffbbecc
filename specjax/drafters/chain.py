"""The usual draft: tokens drawn one after another."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import Draft, History, Model, Tokens, Turn, distribution, draw
from specjax.drafters.chances import log_chances
from specjax.drafters.model import ModelPredictor
from specjax.drafters.predictor import PredictorDrafter
from specjax.drafters.vocabularies import SharedIds


class _Progress(NamedTuple):
    drawn: jax.Array
    going: jax.Array  # [B] bool
    sure: jax.Array  # [B], the product of each step's top probability
    history: History  # With the draft so far.
    draft: Draft
    state: Any


class ChainDrafter(PredictorDrafter):
    """Draws up to `k` tokens, under the target's own sampling settings.

    A row stops once the product of the predictor's top probabilities is below `confidence`, or
    without one as the turn's `pace` says. The steps that no row takes are not run.
    """

    k: int = struct.field(pytree_node=False)
    confidence: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def of(cls, model: Model, k: int, vocab_size: int) -> Self:
        """From a model that shares the tokenizer of a target with `vocab_size` logits."""
        return cls(ModelPredictor(model, SharedIds(model.vocab_size, vocab_size)), k)

    @property
    def size(self) -> int:
        return self.k

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        # A coupled verifier reads no q, and a paced draft is often empty: its zeros would be waste.
        gives_q = turn.pace is None or not turn.coupled

        def draw_one(so_far: _Progress) -> _Progress:
            at, going, sure, history, draft, state = so_far
            last = Tokens(history.tokens.last[:, None], going.astype(jnp.int32))
            logits, state, cache = self.predictor.extend(
                state, turn.replace(cache=draft.cache), last, at
            )
            probs, usable = distribution(logits, turn.sampling, history)
            token = jax.vmap(draw)(turn.keys[:, at], probs[:, 0])
            going &= usable[:, 0]
            history = history.append(Tokens(token[:, None], going.astype(jnp.int32)))
            draft = Draft(
                draft.tokens.at[:, at].set(token),
                draft.probs.at[:, at].set(probs[:, 0]) if gives_q else None,
                draft.length + going,
                cache=cache,
            )
            # The unsure token stays: dropping a token for what it is would bias the output.
            if self.confidence:
                sure *= jax.nn.softmax(logits[:, 0]).max(-1)
                going &= sure >= self.confidence
            elif turn.pace is not None:
                sure *= jnp.exp(log_chances(turn, at, logits)[:, 0].max(-1))
                going &= ~(sure < turn.pace.floor[at])
            return _Progress(at + 1, going, sure, history, draft, state)

        batch = len(turn.running)
        most = self.k if turn.pace is None else jnp.minimum(self.k, turn.pace.most)
        empty = Draft(
            jnp.zeros((batch, self.k), jnp.int32),
            jnp.zeros((batch, self.k, turn.target.vocab_size), jnp.float32) if gives_q else None,
            jnp.zeros(batch, jnp.int32),
            cache=turn.cache,
        )
        done = lax.while_loop(
            lambda so_far: (so_far.drawn < most) & so_far.going.any(),
            draw_one,
            _Progress(jnp.int32(0), turn.running, jnp.ones(batch), turn.history, empty, state),
        )
        return done.draft, done.state
