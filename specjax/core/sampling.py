"""From logits to the distribution that a row samples from, and draws from it.

The order is token rules, the bias, penalties, timestamp rules, a grammar, temperature, top-k,
top-p, min-p. A greedy row's distribution is one-hot at the lowest index among its largest logits,
and a filter keeps all tokens that tie at its edge. Every setting is an array. A stage that no row
asks for is skipped: at run time, or, in a program for given `Stages`, by leaving it out.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike

from specjax.core import rows
from specjax.core.records import Draft, History
from specjax.core.timestamps import TimestampRules
from specjax.core.token_rules import TokenRules
from specjax.settings import MAX_BIASED_TOKENS

DRAW_GROUPS = 256
EDGE_BITS = 30  # Of a float32 from 0 to 1.
# A GPU launches kernels for each pass, but the work doubles with each bit that a pass settles.
FEW_DISTRIBUTIONS, BITS_FOR_FEW, BITS_FOR_MANY = 16, 6, 3


class LogitBias(struct.PyTreeNode):
    """Numbers to add to some tokens' logits. The width is fixed, so no request compiles anew."""

    ids: jax.Array  # [B, MAX_BIASED_TOKENS] int32
    values: jax.Array  # [B, MAX_BIASED_TOKENS] float32; 0 at padding

    @classmethod
    def of(cls, batch: int, biases: Mapping[int, float] | Sequence[Any]) -> Self:
        """Takes one mapping from ids to numbers for all rows, or a list with one for each."""
        shape = (batch, MAX_BIASED_TOKENS)
        ids, values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for row, bias in enumerate(
            map(dict, [biases] * batch if isinstance(biases, Mapping) else biases)
        ):
            ids[row, : len(bias)], values[row, : len(bias)] = [*bias], [*bias.values()]
        return cls(jax.device_put(ids), jax.device_put(values))

    def added_to(self, logits: jax.Array) -> jax.Array:
        """Returns the logits [B, M, V] with the bias added at every node."""
        zeros = jnp.zeros(logits.shape[-1], jnp.float32)
        dense = jax.vmap(lambda ids, values: zeros.at[ids].add(values))(self.ids, self.values)
        return logits + dense[:, None]


class Stages(NamedTuple):
    """The stages of sampling that a program has. The default is greedy, with none."""

    sampled: bool = False
    top_k: bool = False
    top_p: bool = False
    penalties: bool = False  # The bias counts as one.

    @classmethod
    def wanted_by(cls, settings: Any) -> Self:
        """Returns the stages that filled-in `Settings` need, or flags [B] for a `Sampling`."""
        sampled, penalties = settings.temperature > 0, settings.repetition_penalty != 1
        penalties |= (settings.presence_penalty != 0) | (settings.frequency_penalty != 0)
        bias = settings.logit_bias
        penalties |= bias.values.any(-1) if isinstance(bias, LogitBias) else bool(bias)
        filters = sampled & (settings.top_k > 0), sampled & (settings.top_p < 1)
        return cls(sampled, *filters, penalties)

    @classmethod
    def covering(cls, several: Iterable[Self]) -> Self:
        """Returns the stages that any of several has."""
        return cls(*(any(map(np.any, flags)) for flags in zip(*several, strict=True)))


class Sampling(struct.PyTreeNode):
    """Each row's sampling settings, as arrays [B]."""

    temperature: jax.Array  # 0 is greedy
    top_k: jax.Array  # 0 is off
    top_p: jax.Array  # 1 is off
    min_p: jax.Array  # 0 is off
    repetition_penalty: jax.Array  # 1 is off; for tokens anywhere in the history
    presence_penalty: jax.Array  # 0 is off; for tokens in the output
    frequency_penalty: jax.Array  # 0 is off; for each time a token is in the output
    logit_bias: LogitBias | None = None
    rules: TokenRules | None = None
    timestamps: TimestampRules | None = None
    stages: Stages | None = struct.field(pytree_node=False, default=None)  # None: branch on data.
    details: bool = struct.field(pytree_node=False, default=False)  # Whether to log `Details`.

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
        logit_bias: Mapping[int, float] | Sequence[Any] | None = None,
    ) -> Self:
        """Puts settings on the device.

        Args:
            batch: The number of rows, B. Each other argument is the field of its name, as one
                value for all rows or as a list with one for each.
        """
        return cls(
            per_row(temperature, batch, np.float32),
            per_row(top_k, batch, np.int32),
            per_row(top_p, batch, np.float32),
            per_row(min_p, batch, np.float32),
            per_row(repetition_penalty, batch, np.float32),
            per_row(presence_penalty, batch, np.float32),
            per_row(frequency_penalty, batch, np.float32),
            None if logit_bias is None else LogitBias.of(batch, logit_bias),
        )

    def specialised(self) -> Self:
        """Returns the same settings, for a program that has just their stages and no branch.

        Call it outside `jit`, and again after changing a setting.
        """
        return self.replace(stages=Stages.covering([Stages.wanted_by(jax.device_get(self))]))

    @property
    def all_greedy(self) -> bool:
        """Whether it is known, while tracing, that every row is greedy."""
        return self.stages is not None and not self.stages.sampled

    def choose(self, stage: str, with_it: Callable[[], Any], without: Callable[[], Any]) -> Any:
        """Calls `with_it` if any row wants that one of the `Stages`, and otherwise `without`."""
        if self.stages is not None:
            return with_it() if getattr(self.stages, stage) else without()
        return lax.cond(getattr(Stages.wanted_by(self), stage).any(), with_it, without)


def per_row(value: ArrayLike, batch: int, dtype: type) -> jax.Array:
    """Returns an array [B], from one value for all rows or from one for each."""
    if isinstance(value, jax.Array):
        return jnp.broadcast_to(value, batch).astype(dtype)
    return jax.device_put(np.broadcast_to(np.asarray(value, dtype), batch))  # Compiles nothing.


def distribution(
    logits: jax.Array, sampling: Sampling, history: History, draft: Draft | None = None
) -> tuple[jax.Array, jax.Array]:
    """Turns logits into the probabilities that each row samples from.

    Args:
        logits: The logits [B, M, V] at M nodes. Without a draft, M is 1.
        sampling: Each row's settings.
        history: The committed tokens, which the penalties count.
        draft: The draft whose nodes those are. A node's penalties count its ancestors too.

    Returns:
        The probabilities [B, M, V], and whether each node's logits were usable [B, M]. Logits with
        a NaN, +inf or nothing but -inf are not, and give some finite distribution.
    """
    return standardise(penalise(logits.astype(jnp.float32), sampling, history, draft), sampling)


def standardise(logits: jax.Array, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Does the rest of `distribution`, for logits that `penalise` has returned."""
    best, top = greedy_choice(logits)
    usable, sampled = jnp.isfinite(top), (sampling.temperature > 0)[:, None, None]

    def greedy() -> jax.Array:
        return jax.nn.one_hot(best, logits.shape[-1], dtype=jnp.float32)

    def tempered() -> jax.Array:
        temperature = jnp.where(sampled, sampling.temperature[:, None, None], 1)
        weights = jnp.exp((logits - top[..., None]) / temperature)  # The largest is 1.
        weights = _filter(jnp.where(sampled & usable[..., None], weights, greedy()), sampling)
        return weights / weights.sum(-1, keepdims=True)

    return sampling.choose("sampled", tempered, greedy), usable


def soft_distribution(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """Like `standardise`, but a greedy row gets its softmax, which says more than a one-hot."""
    sampled = (sampling.temperature > 0)[:, None, None]
    return jnp.where(sampled, standardise(logits, sampling)[0], jax.nn.softmax(logits))


def greedy_choice(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the first best token and its logit. Unusable logits give 0 and no finite number."""

    def in_two_passes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A CPU vectorises these, and not an argmax. Its `max` may pass over a NaN."""
        top = logits.max(-1, keepdims=True)
        sound = (logits <= top).all(-1)
        return rows.first_true(logits == top), jnp.where(sound, top[..., 0], jnp.nan)

    def in_one_pass(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.argmax(logits, -1).astype(jnp.int32), logits.max(-1)

    best, top = lax.platform_dependent(logits, cpu=in_two_passes, default=in_one_pass)
    return jnp.where(jnp.isfinite(top), best, 0), top


def penalise(
    logits: jax.Array,
    sampling: Sampling,
    history: History,
    draft: Draft | None = None,
    first_node: jax.Array | int = 0,
) -> jax.Array:
    """Applies the rules, bias and penalties to logits [B, M, V], at the nodes from `first_node` on.

    Counts come from the history itself, so a rejected token can never linger in them. A draft's
    `allowed` comes last. Where the rules would leave it no token, they give way.
    """
    if draft is not None and draft.allowed is not None:
        words = lax.dynamic_slice_in_dim(draft.allowed, first_node, logits.shape[1], axis=1)
        bits = words[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        allowed = bits.reshape(*words.shape[:2], -1)[..., : logits.shape[-1]] > 0
        ruled = penalise(logits, sampling, history, draft.replace(allowed=None), first_node)
        if sampling.rules is not None:
            ruled = jnp.where((allowed & (ruled > -jnp.inf)).any(-1)[..., None], ruled, logits)
        return jnp.where(allowed, ruled, -jnp.inf)
    if sampling.rules is not None:
        logits = sampling.rules.applied_to(logits, history, draft, first_node)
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
            in_output += count(draft.tokens, draft.paths(first_node, logits.shape[1]))
        biased = logits if sampling.logit_bias is None else sampling.logit_bias.added_to(logits)
        shrunk = jnp.where(biased > 0, biased / repetition, biased * repetition)
        result = jnp.where(in_prompt + in_output > 0, shrunk, biased)
        return result - presence * (in_output > 0) - frequency * in_output

    result = sampling.choose("penalties", penalised, lambda: logits)
    if (timestamps := sampling.timestamps) is None:
        return result
    timed = functools.partial(timestamps.applied_to, result, history, draft, first_node)
    may_branch = sampling.stages is None
    return lax.cond(timestamps.wanted.any(), timed, lambda: result) if may_branch else timed()


def _filter(weights: jax.Array, sampling: Sampling) -> jax.Array:
    """Zeroes what top-k, top-p and min-p remove from `weights`, whose largest entry is 1."""
    top_k, top_p, min_p = (
        setting[:, None, None] for setting in (sampling.top_k, sampling.top_p, sampling.min_p)
    )

    def keep_largest(stage: str, weights: jax.Array, worth: ArrayLike, quota: Any) -> jax.Array:
        def cut() -> jax.Array:
            on = getattr(Stages.wanted_by(sampling), stage)[:, None, None]
            search = _edge if sampling.stages is None else _edge_in_few_passes
            return jnp.where(on & (weights < search(weights, worth, quota)), 0, weights)

        return sampling.choose(stage, cut, lambda: weights)

    weights = keep_largest("top_k", weights, 1, top_k)
    weights = keep_largest("top_p", weights, weights, top_p * weights.sum(-1, keepdims=True))
    return jnp.where(weights < min_p, 0, weights)


def _edge(weights: jax.Array, worth: ArrayLike, quota: jax.Array) -> jax.Array:
    """The highest level in [0, 1] such that the weights which reach it are worth `quota`.

    Non-negative floats are ordered like their bits, so the level is found exactly, a bit at a time.
    That is far quicker than a sort.
    """

    def settle_bit(i: jax.Array, level: jax.Array) -> jax.Array:
        higher = level | (1 << EDGE_BITS - 1) >> i
        reach = weights >= lax.bitcast_convert_type(higher, jnp.float32)
        enough = jnp.where(reach, worth, 0).sum(-1, keepdims=True) >= quota
        return jnp.where(enough, higher, level)

    level = lax.fori_loop(0, EDGE_BITS, settle_bit, jnp.zeros((*weights.shape[:-1], 1), jnp.int32))
    return jnp.minimum(lax.bitcast_convert_type(level, jnp.float32), 1)


@jax.jit  # Traced once for all the steps of a draft.
def _edge_in_few_passes(weights: jax.Array, worth: ArrayLike, quota: jax.Array) -> jax.Array:
    """`_edge` with no loop. A pass tries every value of the next few bits at once."""
    few = weights.size <= FEW_DISTRIBUTIONS * weights.shape[-1]
    bits = BITS_FOR_FEW if few else BITS_FOR_MANY
    worth = jnp.broadcast_to(worth, weights.shape)[..., None, :]
    level = jnp.zeros((*weights.shape[:-1], 1), jnp.int32)
    for shift in range(EDGE_BITS - bits, -1, -bits):
        levels = level | jnp.arange(1 << bits) << shift
        reach = weights[..., None, :] >= lax.bitcast_convert_type(levels, jnp.float32)[..., None]
        enough = jnp.where(reach, worth, 0).sum(-1) >= quota
        level = jnp.where(enough, levels, level).max(-1, keepdims=True)
    return jnp.minimum(lax.bitcast_convert_type(level, jnp.float32), 1)


def draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """Draws a token by Gumbel-max, twice: a group by its total, and then a token within it.

    That takes some 400 random numbers where one Gumbel-max takes V. Ids are dealt round the groups,
    so likely tokens seldom share one, and two draws with one key agree about as often as under a
    single Gumbel-max.

    Args:
        key: A PRNG key.
        weights: Non-negative weights [V], which need not add up to 1.

    Returns:
        A token id, with probability proportional to its weight. It never has weight zero.
    """
    group_noise, member_noise = _noise(key, weights.size)
    groups = group_noise.size
    dealt = jnp.pad(weights, (0, -weights.size % groups)).reshape(-1, groups)
    totals = lax.platform_dependent(dealt, cpu=_sum_of_rows, default=lambda rows: rows.sum(0))
    group = jnp.argmax(jnp.log(totals) + group_noise)
    members = rows.pick(dealt, jnp.broadcast_to(group, len(dealt)))
    return (jnp.argmax(jnp.log(members) + member_noise) * groups + group).astype(jnp.int32)


def gumbel_noise(key: jax.Array, vocab_size: int) -> jax.Array:
    """Returns about what `draw` adds to each token's log-weight [V] with this key."""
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
