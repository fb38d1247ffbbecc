import jax
import pytest

from specjax.core import loop
from specjax.drafters import LookupDrafter
from specjax.testing import tiny_target
from tests import toys

CASES = [
    ([1, 2, 3], []),
    ([7, 2, 5, 6, 2], []),  # Too short a match.
    ([1, 2, 5, 6, 7, 1, 2], [5, 6]),
    ([1, 2, 5, 1, 2, 6, 7, 1, 2], [6, 7]),  # The latest.
    ([0, 1, 2, 5, 6, 7, 1, 2, 8, 0, 1, 2], [5, 6, 7]),  # The longest, and a longer draft for it.
    ([1, 2, 1, 2, 1, 2], [1, 2, 1, 2]),  # It runs on into what it has copied.
    ([0, 0, 0], [0, 0]),  # Padding is no match.
    ([3] * 30, [3] * 6),
]


def drafts(target, state, drafter):
    draft, _ = jax.jit(loop.propose)(target, drafter, state)
    return [row[:count].tolist() for row, count in zip(draft.tokens, draft.length, strict=True)]


def test_what_is_copied():
    target, drafter = toys.constant([0] * 9), LookupDrafter(6)
    prompts, expected = zip(*CASES, strict=True)
    state = toys.jit_start(target, drafter, *toys.inputs(prompts, 4), 4)
    assert drafts(target, state, drafter) == list(expected)


@pytest.mark.parametrize("width", [6, 9])
def test_an_encoder_decoder_copies_from_its_source_and_stops_at_its_end(width):
    target, drafter = tiny_target("t5"), LookupDrafter(6)
    sources = [[3, 1, 2, 3, 3, 2], [1, 2, 2, 3], [3, 3]]
    state = toys.jit_start(target, drafter, *toys.inputs(sources, 8, width=width), 8)
    said = toys.Tokens.of([[1, 2], [1, 2, 2], [1, 2, 3, 1, 2]])
    state = state.replace(history=state.history.append(said))
    assert drafts(target, state, drafter) == [[3, 3], [3], [3, 1]]
