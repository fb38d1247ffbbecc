"""A quick search for the sublayers to skip, on the target's own greedy text."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core import Sampling, Stopping, Tokens, run, start, theory
from specjax.drafters.skip import Skipped
from specjax.models import Transformer

SHARES = np.arange(2, 14) / 16  # Of the sublayers, to try skipping.


@dataclasses.dataclass(frozen=True)
class SkipSearch:
    skipped: Skipped
    alpha: float  # On the search's own few tokens, so it reads high.
    c: float  # Estimated, as the share of the weights that is still read.


def search_skipped(target: Transformer, prompts: Tokens, k: int, tokens: int = 16) -> SkipSearch:
    """Ranks sublayers by the harm of skipping each alone, for its weights; then tries how many.

    That is one pass over `tokens` tokens of each prompt for each sublayer, and a dozen more.
    """
    cache, text = _own_text(target, target.partitioning.place(prompts, "batch"), tokens)
    sizes = np.tile(_sublayer_sizes(target), (target.config.layers, 1))
    reference = _log_probs(target, cache, text, np.zeros(sizes.shape, bool))

    def flags(chosen: Any) -> np.ndarray:
        return np.isin(np.arange(sizes.size), chosen).reshape(sizes.shape)

    def compared(chosen: Any) -> list[float]:
        return jax.device_get(_compare(reference, _log_probs(target, cache, text, flags(chosen))))

    present = np.flatnonzero(sizes).tolist()
    order = sorted(present, key=lambda one: compared([one])[0] / sizes.flat[one])
    total = sizes.sum() + target.head.inputs * target.head.outputs
    found = [
        SkipSearch(
            tuple(map(tuple, flags(order[:count]).tolist())),
            float(compared(order[:count])[1]),
            float(1 - sizes.flat[order[:count]].sum() / total),
        )
        for count in sorted({*np.ceil(SHARES * len(order)).astype(int).tolist()})
    ]
    return max(found, key=lambda one: float(theory.speedup(one.alpha, k, one.c)))


def _sublayer_sizes(target: Transformer) -> list[int]:
    """The weights that a step reads; cross-attention's keys and values are ready."""
    block = dataclasses.replace(target.config, layers=1).build(jnp.float32).blocks[0]
    parts = (block.attention, block.cross and (block.cross.query, block.cross.output), block.mlp)
    return [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in parts]


@functools.partial(jax.jit, static_argnums=2)
def _own_text(target: Transformer, prompts: Tokens, tokens: int) -> tuple[Any, Tokens]:
    """The cache after the prompts, and the root with what the target says next."""
    batch = len(prompts.ids)
    keys = jax.random.split(jax.random.key(0), batch)
    state = start(
        target, None, prompts, keys, Sampling.of(batch), Stopping.of(batch, tokens), tokens
    )
    ids = [state.history.tokens.last[:, None], run(target, None, state).output.ids[:, :-1]]
    return state.cache, Tokens(jnp.concatenate(ids, axis=1), jnp.full(batch, tokens))


@jax.jit
def _log_probs(target: Transformer, cache: Any, text: Tokens, skipped: jax.Array) -> jax.Array:
    logits = target.extend(cache, text, skipped=skipped)[0].logits
    return target.partitioning.constrain(jax.nn.log_softmax(logits))


@jax.jit
def _compare(p: jax.Array, q: jax.Array) -> list[jax.Array]:
    """From log-probabilities: the divergence of q from p, and how often their best tokens agree."""
    return [(jnp.exp(p) * (p - q)).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).mean()]
