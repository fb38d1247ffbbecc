"""What is trained must be what decodes: each student's logits against its drafter's own."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_model
from specjax.checkpoints import open_checkpoint
from specjax.core import Outcome, Tokens, Tree, Turn
from specjax.drafters import Borrowed, SharedIds
from specjax.drafters.heads.losses import DistillBatch
from specjax.drafters.heads.registry import import_method
from specjax.training import Recipe
from specjax.training.assembly import layout_for, output_spec
from specjax.training.padding import padded, width_for
from specjax.training.starts import initial_checkpoint
from specjax.training.students import HeadsStudent, ModelStudent
from specjax.training.teacher import score_text

PROMPT = padded([[5, 200, 7, 200, 9], [250]], 2)
OUTPUT = padded([[200, 3, 4, 5, 6, 7, 8], [9, 250, 11, 12, 13, 14, 15]], 2)
DEPTH = 3


def steps_of(batch, steps):
    """An objective that returns the logits which it was to score."""
    return steps


def test_widths():
    assert [width_for(n) for n in (1, 32, 33, 48, 49, 65, 97)] == [32, 32, 48, 48, 64, 96, 128]


@pytest.mark.parametrize("family", ["t5", "llama", "gpt2"])
def test_a_model_reads_whole_texts_as_it_decodes_them(family):
    name = f"random:{family}-tiny"
    model = load_model(name, "float32")
    stacked = load_model(
        name, "float32", partitioning=layout_for(model.config, None, "float32", "auto")
    )
    student = ModelStudent(SharedIds(model.vocab_size, model.vocab_size), steps_of, kept_tokens=0)
    (step,) = jax.jit(ModelStudent.loss)(student, stacked, DistillBatch.one_hot(PROMPT, OUTPUT))
    expected = decoded(model)
    np.testing.assert_allclose(step.logits[:, :7], expected, atol=1e-4)

    ids, probs = score_text(
        model, PROMPT, OUTPUT, output_spec(model.config, model.config, Recipe(top_logits=3), 2.0)
    )
    best, places = jax.lax.top_k(jax.nn.softmax(expected / 2), 3)
    np.testing.assert_array_equal(ids[:, :7], places)
    np.testing.assert_allclose(probs[:, :7], best, atol=1e-5)


@jax.jit
def decoded(model):
    prefill = model.prefill(PROMPT, 8)
    inputs = jnp.concatenate([prefill.context.last[:, None], OUTPUT.ids[:, :6]], axis=1)
    return model.extend(prefill.cache, Tokens(inputs, OUTPUT.length))[0].logits


@jax.jit
def drafted(target, predictor):
    """Logits along the output's tokens from its third on: as a chain, and inside a tree."""
    layers, ones = predictor.hidden_layers, jnp.ones(2, jnp.int32)
    prefill = target.prefill(PROMPT, 16, layers)
    state = predictor.init(PROMPT, prefill, 16)
    nodes = Tokens(jnp.concatenate([prefill.context.last[:, None], OUTPUT.ids[:, :3]], 1), 4 * ones)
    output, _ = target.extend(prefill.cache, nodes, hidden_layers=layers)
    path = jnp.tile(jnp.arange(4), (2, 1))
    state = predictor.update(state, Outcome(None, nodes, output, path, Tokens(path, 2 * ones)))

    turn = Turn(*[None] * 6)
    tree = Tree.from_parents(jnp.array([[0, 0, 2, 2]] * 2))
    chain, in_tree, tree_state = [], [], state
    for step in range(DEPTH):
        own = OUTPUT.ids[:, 1 + step, None]
        logits, state, _ = predictor.extend(state, turn, Tokens(own, ones), jnp.int32(step))
        chain.append(logits[:, 0])
        level = jnp.concatenate([own + 1, own], 1) if step else own  # A wrong sibling comes first.
        logits, tree_state, _ = predictor.extend(
            tree_state, turn, Tokens(level, ones * level.shape[1]), max(0, 2 * step - 1), tree
        )
        in_tree.append(logits[:, -1])
    return chain, in_tree


@pytest.mark.usefixtures("hydra_heads")
@pytest.mark.parametrize(
    ("method", "family"),
    [("eagle", "t5"), ("eagle", "llama"), ("medusa", "gpt2"), ("hydra_heads:HYDRA", "gpt2")],
)
@pytest.mark.long
def test_heads_draft_what_they_are_trained_on(method, family):
    recipe, opened = (
        Recipe(method=method, k=DEPTH, draft_vocab=100),
        open_checkpoint(f"random:{family}-tiny"),
    )
    target = load_model(opened, "float32")
    heads = load_model(initial_checkpoint(recipe, opened, None, seed=1), "float32")
    borrowed, spec = (
        Borrowed.of(target, heads.config),
        output_spec(heads.config, target.config, recipe, 0.0),
    )
    batch = spec.batch(PROMPT, OUTPUT, score_text(target, PROMPT, OUTPUT, spec))
    batch = batch.replace(top_ids=jnp.tile(jnp.arange(target.vocab_size), (2, 32, 1)))

    predictor = import_method(method).predictor(heads, borrowed)
    steps = jax.jit(HeadsStudent.loss)(HeadsStudent(borrowed, steps_of), heads, batch)
    assert len(steps) == DEPTH
    for logits in drafted(target, predictor):
        for ahead, step in enumerate(steps):
            log_q = jax.nn.log_softmax(logits[ahead])
            np.testing.assert_allclose(step.log_q[:, 2 + ahead], log_q, atol=1e-4)
            assert np.isfinite(log_q).sum(-1).tolist() == [101, 101]  # And one of the prompt's.


WINDOWED = {"layers": 2, "window": 4, "windowed_layers": (0,)}


@pytest.mark.parametrize(
    ("method", "family", "options", "decoder"),
    [
        ("eagle3", "gpt2", {}, {}),
        ("eagle3", "llama", {"norm_output": True, "norm_before_residual": True}, WINDOWED),
        ("dflash", "t5", {}, {}),
        ("dflash", "gemma2", {"markov_rank": 8, "sample_from_anchor": True}, WINDOWED),
    ],
)
@pytest.mark.long
def test_so_do_heads_that_are_trained_from_anchors(method, family, options, decoder):
    recipe = Recipe(method=method, k=DEPTH, draft_vocab=100)
    opened = open_checkpoint(f"random:{family}-tiny")
    start = initial_checkpoint(recipe, opened, None, 1, options | {"anchor_stride": 1})
    shape = dataclasses.replace(start.config.build(jnp.float32).decoder, **decoder)
    config = dataclasses.replace(start.config, decoder=shape)
    target = load_model(opened, "float32")
    heads = load_model(start.with_weights(config, start.open_weights()[1]), "float32")
    borrowed, spec = Borrowed.of(target, config), output_spec(config, target.config, recipe, 0.0)
    batch = spec.batch(PROMPT, OUTPUT, score_text(target, PROMPT, OUTPUT, spec))
    batch = batch.replace(top_ids=jnp.tile(jnp.arange(target.vocab_size), (2, 32, 1)))
    objective = types.SimpleNamespace(of_blocks=lambda _, drafted, draft, __: (drafted, draft))
    tokens, draft = jax.jit(HeadsStudent(borrowed, objective).loss)(heads, batch)

    assert tokens[0, 2].tolist() == [2, 3, 4]
    assert draft.valid.reshape(tokens.shape)[0].sum(0).tolist() == [7, 6, 5]
    trained = draft.log_q.reshape(*tokens.shape, -1)[:, 2]
    for logits in drafted(target, import_method(method).predictor(heads, borrowed)):
        log_q = jax.nn.log_softmax(jnp.stack(logits, axis=1))
        np.testing.assert_allclose(trained, log_q, atol=1e-4)
        assert (np.isfinite(log_q).sum(-1) == 101).all()
