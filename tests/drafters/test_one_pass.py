"""The drafters that get a whole block from one pass."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from specjax import load_model
from specjax.core import History, Outcome, Sampling, Tokens, Turn
from specjax.drafters import BlockTreeDrafter, ChainDrafter, PardPredictor, SharedIds
from specjax.drafters.acceptance import SHARPNESS
from specjax.drafters.predictor import depths_of
from tests.toys import teacher_forced


class ByDepth(struct.PyTreeNode):
    logits: jax.Array  # [depth, V]

    def extend(self, state, turn, nodes, offset, tree=None):
        return self.logits[depths_of(nodes, offset, tree)], state, None


def greedy_turn(running=(True,)):
    batch = len(running)
    history = History(Tokens.of([[0]] * batch, 12), jnp.ones(batch, jnp.int32))
    keys = jax.random.split(jax.random.key(0), (batch, 12))
    target = load_model("random:llama-tiny", "float32")
    return Turn(
        history, Sampling.of(batch, temperature=0.0), jnp.array(running), keys, target, None
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_has_the_likeliest_prefixes(seed):
    logits = 1.5 * np.random.default_rng(seed).normal(size=(4, 5)).astype(np.float32)
    drafter = BlockTreeDrafter(ByDepth(jnp.array(logits)), size=11, depth=4)
    draft, _ = jax.jit(BlockTreeDrafter.propose)(drafter, None, greedy_turn((True, False)))
    paths = [()]
    for token, parent in zip(draft.tokens[0].tolist(), draft.tree.parents[0].tolist(), strict=True):
        paths.append((*paths[parent], token))

    log_q = np.asarray(jax.nn.log_softmax(SHARPNESS * logits))
    every = [one for depth in range(1, 5) for one in itertools.product(range(5), repeat=depth)]
    best = sorted(every, key=lambda path: -log_q[np.arange(len(path)), path].sum())[:11]
    assert (paths[1:], draft.length.tolist()) == (best, [11, 0])


def test_a_chain_stops_by_the_predictors_own_estimate():
    class Doubtful(ByDepth):
        def acceptance(self, state):
            return jnp.full(1, 0.6)

    turn = greedy_turn()
    certain = 50 * jnp.eye(6, turn.target.vocab_size)
    lengths = [
        ChainDrafter(kind(certain), 6, confidence=0.3).propose(None, turn)[0].length.item()
        for kind in (ByDepth, Doubtful)
    ]
    assert lengths == [6, 3]  # 0.6 ** 3 is the first below 0.3.


@pytest.mark.parametrize("straight_line", [False, True])
def test_pard_catches_up_after_rounds_without_a_draft(straight_line):
    model, text = load_model("random:llama-tiny", "float32"), list(range(40, 54))
    predictor = PardPredictor(model, SharedIds(model.vocab_size, model.vocab_size), 4, 7, 3)
    state = predictor.init(Tokens.of([text[:5]]), None, 16)
    state = predictor.update(state, Outcome(None, None, None, None, Tokens.of([text[5:]])))
    turn, usable = Turn(*[None] * 6, straight_line=straight_line), []
    extend = jax.jit(lambda state: predictor.extend(state, turn, Tokens.of([[0] * 3]), 0)[:2])
    for _ in range(3):
        logits, state = extend(state)
        usable.append(bool(np.isfinite(logits).all()))
    assert usable == [not straight_line] * 2 + [True]
    expected = teacher_forced(model, Tokens.of([text]), Tokens.of([[7, 7, 7]]))
    np.testing.assert_allclose(logits, expected, atol=1e-4)
