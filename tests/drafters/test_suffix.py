import jax
import pytest

from specjax import core
from specjax.drafters import AutoDrafter, SuffixDrafter
from tests import toys

TEXT = "No two words here repeat, but an agent may say it all again."


@pytest.mark.parametrize("wrapped", [lambda one: one, AutoDrafter.of], ids=["fixed", "auto"])
def test_a_later_request_drafts_from_an_earlier_ones_output(wrapped):
    drafter = wrapped(SuffixDrafter.of(16))
    if isinstance(drafter, AutoDrafter):
        drafter = drafter.replace(costs=jax.numpy.tile(1 + 0.01 * jax.numpy.arange(17), (2, 1)))
    engine = toys.reciting(TEXT).replace(drafter=drafter)
    first, second = engine.generate("a"), engine.generate("b")
    assert first.text == second.text == TEXT
    assert first.rounds > 50
    assert second.rounds < 12


def test_its_memory_is_bounded_and_old_outputs_are_forgotten():
    drafter = empty = SuffixDrafter.of(8, capacity=256)
    text = [byte + 3 for byte in TEXT.encode()]

    def rounds():
        return toys.reciting(TEXT).replace(drafter=drafter).generate("a").rounds

    drafter = drafter.remember_output([], [7] * 230).remember_output([], text)  # It wraps around.
    assert rounds() < 20
    drafter = drafter.remember_output([], [7] * 1000)
    assert rounds() > 50
    assert jax.tree.map(jax.numpy.shape, drafter) == jax.tree.map(jax.numpy.shape, empty)


def test_it_learns_nothing_where_a_seeds_text_would_depend_on_that():
    engine = toys.reciting(TEXT).replace(drafter=SuffixDrafter.of(8), verifier=core.verify_tokens)
    assert engine.generate("a").rounds == engine.generate("a").rounds
