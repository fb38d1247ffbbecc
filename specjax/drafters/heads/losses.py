"""The distillation losses of DistillSpec (Zhou et al., 2024), and the batch that they read.

A divergence compares the teacher's p with the draft's q over the teacher's M likeliest tokens, with
all other tokens lumped as one. That can only lower it, and changes nothing once M is the size of
the vocabulary. B is the batch size, P the prompts' width and O the outputs' width.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Tokens, rows

STEP_DECAY = 0.8  # The weight of a draft step relative to the one before, as in Medusa and EAGLE-3.
_LEAST_REST = 1e-6  # Below this, one minus a float32 sum is only rounding.
_LEAST_LOG = -60.0


def _kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    return (jnp.exp(log_a) * (log_a - log_b)).sum(-1)


def _jensen_shannon(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2)
    return (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


DIVERGENCES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "fkl": _kl,
    "rkl": lambda log_p, log_q: _kl(log_q, log_p),
    "jsd": _jensen_shannon,
    "tvd": lambda log_p, log_q: jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(-1) / 2,
}


class DistillBatch(struct.PyTreeNode):
    """Prompts, outputs, and what the teacher computed along them."""

    prompt: Tokens  # [B, P]
    output: Tokens  # [B, O]
    top_ids: jax.Array  # [B, O, M] int32: the teacher's likeliest tokens for each output position
    top_probs: jax.Array  # [B, O, M] float32: their probabilities
    hidden: tuple[jax.Array, ...] = ()  # [B, T, width] for each layer, along the decoder's text
    encoded: jax.Array | None = None  # [B, P, width]: the encoder's output
    seeds: jax.Array | None = None  # [B] uint32, new at each step of training

    @classmethod
    def one_hot(cls, prompt: Tokens, output: Tokens) -> Self:
        """Returns a batch with the output as hard labels, which makes forward KL cross-entropy."""
        ids = output.ids[..., None]
        return cls(prompt, output, ids, jnp.ones(ids.shape))


class LossTotals(struct.PyTreeNode):
    """Sums over a batch's output tokens. Training minimises `loss / tokens`."""

    loss: jax.Array
    overlap: jax.Array  # The sum of the first step's acceptance rates, so α is `overlap / tokens`.
    tokens: jax.Array


class DraftLogits(struct.PyTreeNode):
    """A draft's logits for each output token, over its own vocabulary of C tokens."""

    logits: jax.Array  # [B, O, C]
    columns: jax.Array  # [B, O, M] int32: where each of the teacher's top tokens is in C, or -1
    valid: jax.Array  # [B, O] bool: the positions that count

    @property
    def log_q(self) -> jax.Array:
        """The log-probabilities of the top tokens, [B, O, M]; -inf for those not in C."""
        own = jnp.take_along_axis(self.logits, jnp.maximum(self.columns, 0), axis=-1)
        total = jax.nn.logsumexp(self.logits, axis=-1, keepdims=True)
        return jnp.where(self.columns < 0, -jnp.inf, own - total)


def divergence(name: str, p: jax.Array, draft: DraftLogits) -> jax.Array:
    """Returns the divergence [B, O] between the teacher's probabilities `p` [B, O, M] and a draft.

    `p` is renormalised over the tokens that the draft can propose, and the result is weighted by
    their share of `p`.
    """

    def with_rest(logs: jax.Array, listed: jax.Array) -> jax.Array:
        rest = jnp.log(jnp.maximum(1 - listed.sum(-1, keepdims=True), _LEAST_REST))
        return jnp.concatenate([logs, rest], axis=-1)

    lacking, log_q = draft.columns < 0, draft.log_q
    log_p = with_rest(jnp.where(lacking, -jnp.inf, jnp.maximum(jnp.log(p), _LEAST_LOG)), p)
    log_share = jax.nn.logsumexp(log_p, axis=-1, keepdims=True)
    lacking = jnp.pad(lacking, ((0, 0), (0, 0), (0, 1)))
    # Where both sides are the same, every divergence's term is zero.
    logs = (
        jnp.where(lacking, 0, one) for one in (log_p - log_share, with_rest(log_q, jnp.exp(log_q)))
    )
    return jnp.where(draft.valid, jnp.exp(log_share[..., 0]) * DIVERGENCES[name](*logs), 0)


def overlap(p: jax.Array, draft: DraftLogits, greedy: bool) -> jax.Array:
    """Returns Σ min(p, q) [B, O], whose mean is α. When sampling, it omits the lumped tokens."""
    if greedy:
        shared = jnp.argmax(draft.logits, axis=-1) == draft.columns[..., 0]
    else:
        shared = jnp.minimum(p, jnp.exp(draft.log_q)).sum(-1)
    return jnp.where(draft.valid, shared, 0.0)


@dataclasses.dataclass(frozen=True)
class Objective:
    """One of `DIVERGENCES` at a temperature. At 0, the loss is taken at 1 and α is greedy."""

    divergence: str
    temperature: float

    def __call__(self, batch: DistillBatch, steps: Sequence[DraftLogits]) -> LossTotals:
        """Scores a draft, whose `steps[s]` predicts each output token from s + 1 tokens away."""
        steps = [step.replace(logits=step.logits / (self.temperature or 1.0)) for step in steps]
        p = jnp.where(batch.output.mask[..., None], batch.top_probs, 0)
        losses = jnp.stack([divergence(self.divergence, p, step).sum() for step in steps])
        return LossTotals(
            losses @ STEP_DECAY ** jnp.arange(len(steps)),
            overlap(p, steps[0], greedy=not self.temperature).sum(),
            batch.output.length.sum(dtype=jnp.float32),
        )

    def of_blocks(
        self, batch: DistillBatch, drafted: jax.Array, draft: DraftLogits, weights: jax.Array
    ) -> LossTotals:
        """Scores A blocks of S tokens in each row, scaled up as if one began at every token.

        Args:
            batch: The teacher's outputs.
            drafted: [B, A, S], which of the output's tokens each slot predicts.
            draft: The slots' logits, with A × S in place of O.
            weights: [S], the weight of each slot's divergence.

        Returns:
            The totals.
        """
        draft = draft.replace(logits=draft.logits / (self.temperature or 1.0))
        p = rows.take(batch.top_probs, drafted.reshape(draft.valid.shape))
        p = jnp.where(draft.valid[..., None], p, 0)
        losses = divergence(self.divergence, p, draft).reshape(drafted.shape)
        first = np.s_[:, :: len(weights)]
        shared = overlap(p[first], jax.tree.map(lambda x: x[first], draft), not self.temperature)
        tokens = batch.output.length.sum(dtype=jnp.float32)
        scale = tokens / jnp.maximum(draft.valid[first].sum(), 1)
        return LossTotals(scale * (losses * weights).sum(), scale * shared.sum(), tokens)
