"""Walks the target and the drafter along given outputs, a token at a time, and scores each."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from specjax.core import Drafter, Model, Outcome, State, Tokens, distribution, loop, rows
from specjax.core.sampling import penalise
from specjax.drafters import ModelDrafter
from specjax.engine import Engine
from specjax.engine.encoding import Row
from specjax.engine.packing import shape_of

BATCH_SIZE = 8  # The least; one row at a time would waste most of each read of the weights.
TOP_P_SLACK = 0.02  # Rounding can move top-p's edge past a token, however far below the last it is.


class Scores(struct.PyTreeNode):
    """For each token x, with p and q the target's and the drafter's distributions before it."""

    overlap: jax.Array  # Σ min(p, q), whose mean is α; with a lenience l, Σ min(p / l, q)
    probability: jax.Array  # p(x)
    rank_mass: jax.Array  # the mass that ranks before x, by probability and then by id
    shortfall: jax.Array  # how far x's logit is below the lowest that the filters allow, or 0
    top_logit: jax.Array
    logprob: jax.Array  # as a completion gives it
    lean: jax.Array  # f(x) - E_p f for f = min(1, q / p): how much the draft favours x
    lean_variance: jax.Array  # Var_p f


def replay(
    engine: Engine, prompts: Sequence[Row], outputs: Sequence[Sequence[int]], lenience: float = 1.0
) -> list[Scores]:
    """Scores for each output, as NumPy arrays over its tokens."""
    drafter = engine.drafter
    if isinstance(drafter, ModelDrafter):
        drafter = drafter.replace(k=1)  # Only the first drafted token's q is needed.
    engine = engine.replace(drafter=drafter, batch_size=max(engine.batch_size, BATCH_SIZE))
    remaining = iter(outputs)
    results = []
    for batch in engine.batches(prompts):
        shape = shape_of(batch, engine.batch_size)
        tokens = [next(remaining) for _ in batch]
        forced = Tokens.of(tokens + [[]] * (shape.batch - len(batch)), shape.new_tokens)
        scores = jax.device_get(
            _replay(engine.target, drafter, engine.begin(batch).state, forced, lenience)
        )
        for index, output in enumerate(tokens):
            results.append(jax.tree.map(operator.itemgetter(np.s_[index, : len(output)]), scores))
    return results


def joined(scores: Sequence[Scores]) -> Scores:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, dtype=np.float64), *scores)


@jax.jit
def _replay(
    target: Model, drafter: Drafter | None, state: State, forced: Tokens, lenience: float
) -> Scores:
    def force(at: jax.Array, carry: tuple[State, Scores]) -> tuple[State, Scores]:
        state, scores = carry
        live = (at < forced.length).astype(jnp.int32)
        draft, state = loop.propose(drafter, state, loop.round_keys(state)[0], target.vocab_size)
        root = loop.nodes_of(state, draft).replace(length=live)
        output, cache = target.extend(
            state.cache, root, hidden_layers=loop.hidden_layers_of(drafter)
        )

        logits = output.logits[:, :1]
        p = distribution(logits, state.sampling, state.history)[0][:, 0]
        q = jnp.where(rows.first(draft.length, 1)[..., None], draft.probs[:, :1], 0).sum(1)
        relaxed = state.sampling.replace(top_p=state.sampling.top_p + TOP_P_SLACK)
        allowed = distribution(logits, relaxed, state.history)[0][:, 0] > 0
        penalised = penalise(logits, state.sampling, state.history)[:, 0]
        score = jax.vmap(functools.partial(_score, lenience=lenience))
        new = score(p, q, allowed, logits[:, 0], penalised, forced.ids[:, at])

        emitted = Tokens(jnp.broadcast_to(forced.ids[:, at, None], root.ids.shape), live)
        outcome = Outcome(draft, output, jnp.zeros_like(root.ids), emitted)
        state = state.replace(
            history=state.history.append(emitted),
            cache=target.commit(cache, live),
            drafter_state=None if drafter is None else drafter.update(state.drafter_state, outcome),
        )
        return state, jax.tree.map(lambda old, value: old.at[:, at].set(value), scores, new)

    zeros = functools.partial(jnp.zeros, forced.ids.shape, jnp.float32)
    empty = Scores(*(zeros() for _ in Scores.__dataclass_fields__))
    return lax.fori_loop(0, forced.length.max(), force, (state, empty))[1]


def _score(
    p: jax.Array,
    q: jax.Array,
    allowed: jax.Array,
    logits: jax.Array,
    penalised: jax.Array,
    token: jax.Array,
    lenience: float,
) -> Scores:
    before = (p > p[token]) | ((p == p[token]) & (jnp.arange(p.size) < token))
    shared = jnp.minimum(p, q)
    favour = shared / jnp.where(p > 0, p, 1) - shared.sum()
    return Scores(
        overlap=jnp.minimum(p / lenience, q).sum(),
        probability=p[token],
        rank_mass=jnp.where(before, p, 0).sum(),
        shortfall=jnp.maximum(jnp.where(allowed, penalised, jnp.inf).min() - penalised[token], 0),
        top_logit=logits.max(),
        logprob=logits[token] - jax.nn.logsumexp(logits),
        lean=favour[token],
        lean_variance=(p * favour**2).sum(),
    )
