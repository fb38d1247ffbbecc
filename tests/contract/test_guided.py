"""A prediction and a grammar, with each kind of drafter on real networks."""

import re

import pytest

from specjax import Engine, Request, Settings
from specjax.checkpoints import ByteTokenizer
from specjax.checkpoints.loading import load_model
from specjax.core.verifiers import VERIFIERS
from tests import toys
from tests.contract.methods import METHODS
from tests.contract.test_contract import MESH

PATTERN = "[a-f]{4}, and then: [0-9]{1,9}"
REQUESTS = [
    Request("One", Settings(max_new_tokens=40, structured_outputs={"regex": PATTERN})),
    Request(
        "Two, longer", Settings(max_new_tokens=40, logit_bias=dict.fromkeys(range(100, 126), 9))
    ),
    Request("x" * 64, Settings(max_new_tokens=128, end_tokens=[])),  # It fills its buffers.
]
CASES = [
    ("token", "llama", None, "auto"),
    ("dynamic-tree", "t5", None, "auto"),
    ("skip", "gpt2", None, "auto"),
    ("recycle", "llama", MESH, "auto"),
    ("auto", "llama", None, "xla"),
]


def cases():
    yield from (pytest.param(*case, marks=pytest.mark.thorough) for case in CASES)
    for name in METHODS.keys() - {case[0] for case in CASES} - {"other-tokenizer", "bigram"}:
        yield pytest.param(name, "llama", None, "auto", marks=pytest.mark.full_size)


@pytest.mark.parametrize(("name", "family", "mesh", "kernel"), sorted(cases(), key=str))
def test_guided_rows_get_plain_decodings_tokens(name, family, mesh, kernel):
    layout = {"partitioning": toys.on_mesh(mesh)} if mesh else {}
    target = load_model(f"random:{family}-tiny", "float32", kernel, **layout)
    plain = Engine(toys.tiny(family), None, ByteTokenizer(), (1,), batch_size=1)
    expected = plain.generate(REQUESTS)
    assert re.fullmatch(PATTERN, expected[0].text)
    make, verifier = METHODS[name]
    engine = Engine(target, make(target), ByteTokenizer(), (1,), VERIFIERS.get(verifier))
    predicted = REQUESTS[1].replace(
        predicted_output=expected[1].text[:20] + "!" + expected[1].text[20:]
    )
    done = engine.generate([REQUESTS[0], predicted, REQUESTS[2]])
    assert [one.tokens for one in done] == [one.tokens for one in expected]
    assert done[1].by_round[0].accepted == 16
    assert max(one.accepted for one in done[0].by_round) >= len(", and then: ") - 4
