"""Qwen3, SmolLM3, Gemma and Phi-3 on each backend. tests/reference has them beside transformers."""

import numpy as np
import pytest

import specjax
from specjax import InputError
from specjax.core import Tokens
from tests import toys
from tests.contract.methods import keeps_the_contract

FAMILIES = ("qwen3", "smollm3", "gemma2", "gemma3", "phi3")
MESH = "data=2,model=2"
PROMPTS, OUTPUTS = Tokens.of([range(3, 20), [7]]), Tokens.of([range(30, 39)] * 2)


def logits(family, dtype="float32", kernel="auto", mesh=None):
    layout = {"partitioning": toys.on_mesh(mesh)} if mesh else {}
    model = specjax.load_model(f"random:{family}-tiny", dtype, kernel, **layout)
    return np.asarray(toys.teacher_forced(model, PROMPTS, OUTPUTS))


@pytest.mark.thorough
@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_backends_agree(family):
    expected = logits(family)
    np.testing.assert_allclose(logits(family, kernel="xla", mesh=MESH), expected, atol=1e-4)
    assert np.abs(logits(family, "bfloat16", "native") - expected).mean() < 0.02


@pytest.mark.parametrize(
    ("name", "family", "mesh"),
    [
        pytest.param("dynamic-tree", "gemma2", None, marks=pytest.mark.thorough),
        *(
            pytest.param(name, family, mesh, marks=pytest.mark.full_size)
            for family in FAMILIES
            for name, mesh in (
                ("fixed-tree", MESH),
                ("trimmed", None),
                ("skip", None),
                ("self", None),
            )
        ),
    ],
)
def test_methods_keep_the_contract(name, family, mesh):
    keeps_the_contract(name, family, mesh)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "method"),
    [("gemma2", "eagle"), ("gemma3", "distill"), ("phi3", "eagle3"), ("smollm3", "dflash")],
)
def test_a_draft_trains_and_leaves_the_output_as_it_is(family, method, tmp_path):
    target, prompts = f"random:{family}-tiny", [f"line {index}" for index in range(10)]
    student = {"draft": f"{target}:1"} if method == "distill" else {}
    settings = specjax.Settings(max_new_tokens=8)
    specjax.train(
        target, prompts, tmp_path / "draft", method=method, steps=2, settings=settings, **student
    )
    engine = specjax.load(target, tmp_path / "draft", k=2)
    done, plain = (
        one.generate("Hello", max_new_tokens=12) for one in (engine, engine.replace(drafter=None))
    )
    assert (done.tokens, done.drafted > 0) == (plain.tokens, True)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_it_is_saved_whole(family, tmp_path):
    model = specjax.load_model(f"random:{family}-tiny", "float32")
    specjax.save_model(model, tmp_path / "saved", None, ())
    again = specjax.load_model(tmp_path / "saved", "float32")
    assert again.config == model.config
    assert toys.same_weights(again, model)


def test_a_kernel_with_no_soft_cap_is_refused():
    with pytest.raises(InputError, match="soft cap"):
        specjax.load("random:gemma2-tiny", kernel="pallas")
