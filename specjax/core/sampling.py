"""From logits to the distribution that a row samples from, and draws from it.

The order is penalties, temperature, top-k, top-p, min-p. A greedy row's distribution is one-hot at
the lowest index among its largest logits, and a filter keeps all tokens that tie at its edge. Every
setting is an array, and a stage that no row asks for is skipped at run time.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike

from specjax.core import rows
from specjax.core.records import Draft, History

DRAW_GROUPS = 256


class Sampling(struct.PyTreeNode):
    """Each row's settings, all of shape [B]."""

    temperature: jax.Array  # 0 is greedy
    top_k: jax.Array  # 0 is off
    top_p: jax.Array  # 1 is off
    min_p: jax.Array  # 0 is off
    repetition_penalty: jax.Array  # 1 is off; for tokens anywhere in the history
    presence_penalty: jax.Array  # 0 is off; for tokens in the output
    frequency_penalty: jax.Array  # 0 is off; for each time a token is in the output

    @classmethod
    def of(
        cls,
        batch: int,
        *,
        temperature: ArrayLike = 0.0,
        top_k: ArrayLike = 0,
        top_p: ArrayLike = 1.0,
        min_p: ArrayLike = 0.0,
        repetition_penalty: ArrayLike = 1.0,
        presence_penalty: ArrayLike = 0.0,
        frequency_penalty: ArrayLike = 0.0,
    ) -> Self:
        """Each setting is one value for all rows, or one for each."""
        return cls(
            per_row(temperature, batch, np.float32),
            per_row(top_k, batch, np.int32),
            per_row(top_p, batch, np.float32),
            per_row(min_p, batch, np.float32),
            per_row(repetition_penalty, batch, np.float32),
            per_row(presence_penalty, batch, np.float32),
            per_row(frequency_penalty, batch, np.float32),
        )


def per_row(value: ArrayLike, batch: int, dtype: type) -> jax.Array:
    if isinstance(value, jax.Array):
        return jnp.broadcast_to(value, batch).astype(dtype)
    return jax.device_put(np.broadcast_to(np.asarray(value, dtype), batch))  # Compiles nothing.


def distribution(
    logits: jax.Array, sampling: Sampling, history: History, draft: Draft | None = None
) -> tuple[jax.Array, jax.Array]:
    """Probabilities [B, M, V] from the logits at M nodes, and whether each is usable [B, M].

    Without a draft M is 1. With one, each node's penalties count its own ancestors too. Logits with
    a NaN, +inf or nothing but -inf are unusable, and give some finite distribution.
    """
    return standardise(penalise(logits.astype(jnp.float32), sampling, history, draft), sampling)


def standardise(logits: jax.Array, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """`distribution`, from logits that have had their penalties."""
    top = logits.max(-1, keepdims=True)
    usable = jnp.isfinite(top) & (logits <= top).all(-1, keepdims=True)
    best = jnp.where(usable[..., 0], rows.first_true(logits == top), 0)
    sampled = (sampling.temperature > 0)[:, None, None]

    def greedy() -> jax.Array:
        return jax.nn.one_hot(best, logits.shape[-1], dtype=jnp.float32)

    def tempered() -> jax.Array:
        temperature = jnp.where(sampled, sampling.temperature[:, None, None], 1)
        weights = jnp.exp((logits - top) / temperature)  # The largest is 1.
        weights = _filter(jnp.where(sampled & usable, weights, greedy()), sampling)
        return weights / weights.sum(-1, keepdims=True)

    return lax.cond(sampled.any(), tempered, greedy), usable[..., 0]


def penalise(
    logits: jax.Array,
    sampling: Sampling,
    history: History,
    draft: Draft | None = None,
    first_node: jax.Array | int = 0,
) -> jax.Array:
    """The logits are at the draft's nodes from `first_node` on.

    Counts come from the history itself, so a rejected token can never linger in them.
    """
    repetition = sampling.repetition_penalty[:, None, None]
    presence = sampling.presence_penalty[:, None, None]
    frequency = sampling.frequency_penalty[:, None, None]

    def count(ids: jax.Array, included: jax.Array) -> jax.Array:
        """ids [B, T], included [B, M, T] -> [B, M, V]"""
        zeros = jnp.zeros((included.shape[1], logits.shape[-1]), jnp.float32)
        return jax.vmap(lambda row, weights: zeros.at[:, row].add(weights))(ids, included)

    def penalised() -> jax.Array:
        ids = history.tokens.ids
        is_prompt = rows.first(history.prompt_length, ids.shape[1])
        in_prompt = count(ids, is_prompt[:, None])
        in_output = count(ids, (history.tokens.mask & ~is_prompt)[:, None])
        if draft is not None and draft.tokens.size:
            size = draft.tokens.shape[1] + 1
            chain = jnp.tril(jnp.ones((len(logits), size, size), bool))
            sees = chain if draft.tree is None else draft.tree.sees
            sees = lax.dynamic_slice_in_dim(sees, first_node, logits.shape[1], axis=1)
            in_output += count(draft.tokens, sees[:, :, 1:])
        shrunk = jnp.where(logits > 0, logits / repetition, logits * repetition)
        result = jnp.where(in_prompt + in_output > 0, shrunk, logits)
        return result - presence * (in_output > 0) - frequency * in_output

    wanted = ((repetition != 1) | (presence != 0) | (frequency != 0)).any()
    return lax.cond(wanted, penalised, lambda: logits)


def _filter(weights: jax.Array, sampling: Sampling) -> jax.Array:
    """Zeroes what top-k, top-p and min-p remove from `weights`, whose largest entry is 1."""
    top_k, top_p, min_p, temperature = (
        setting[:, None, None]
        for setting in (sampling.top_k, sampling.top_p, sampling.min_p, sampling.temperature)
    )

    def keep_largest(
        weights: jax.Array, worth: ArrayLike, quota: jax.Array, on: jax.Array
    ) -> jax.Array:
        on &= temperature > 0

        def cut() -> jax.Array:
            return jnp.where(on & (weights < _edge(weights, worth, quota)), 0, weights)

        return lax.cond(on.any(), cut, lambda: weights)

    weights = keep_largest(weights, 1, top_k, top_k > 0)
    weights = keep_largest(weights, weights, top_p * weights.sum(-1, keepdims=True), top_p < 1)
    return jnp.where(weights < min_p, 0, weights)


def _edge(weights: jax.Array, worth: ArrayLike, quota: jax.Array) -> jax.Array:
    """The highest level in [0, 1] such that the weights which reach it are worth `quota`.

    Non-negative floats are ordered like their bits, so the level is found exactly, a bit at a time.
    That is far quicker than a sort.
    """

    def settle_bit(i: jax.Array, level: jax.Array) -> jax.Array:
        higher = level | (1 << 29) >> i
        reach = weights >= lax.bitcast_convert_type(higher, jnp.float32)
        enough = jnp.where(reach, worth, 0).sum(-1, keepdims=True) >= quota
        return jnp.where(enough, higher, level)

    level = lax.fori_loop(0, 30, settle_bit, jnp.zeros((*weights.shape[:-1], 1), jnp.int32))
    return jnp.minimum(lax.bitcast_convert_type(level, jnp.float32), 1)


def draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """A token with probability proportional to `weights` [V]; never one of weight zero.

    Gumbel-max twice: a group by its total, then a token within it. That takes some 400 random
    numbers where one Gumbel-max takes V. Ids are dealt round the groups, so likely tokens seldom
    share one, and two draws with one key agree about as often as under a single Gumbel-max.
    """
    group_noise, member_noise = _noise(key, weights.size)
    groups = group_noise.size
    dealt = jnp.pad(weights, (0, -weights.size % groups)).reshape(-1, groups)
    group = jnp.argmax(jnp.log(_sum_of_rows(dealt)) + group_noise)
    return (jnp.argmax(jnp.log(dealt[:, group]) + member_noise) * groups + group).astype(jnp.int32)


def favour(key: jax.Array, vocab_size: int) -> jax.Array:
    """[V]: about what `draw` adds to each token's log-weight with this key."""
    return jnp.resize(_noise(key, vocab_size)[0], (vocab_size,))


def _sum_of_rows(array: jax.Array) -> jax.Array:
    """`array.sum(0)`, which XLA takes five times as long over on a CPU."""
    while len(array) > 1:
        a, b, c, d = jnp.split(jnp.pad(array, ((0, -len(array) % 4), (0, 0))), 4)
        array = a + b + c + d
    return array[0]


def _noise(key: jax.Array, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    groups = min(vocab_size, DRAW_GROUPS)
    noise = jax.random.gumbel(key, (groups + -(-vocab_size // groups),), jnp.float32)
    return noise[:groups], noise[groups:]
