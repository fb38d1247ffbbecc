"""Against the figures printed by Leviathan et al."""

import numpy as np
import pytest

from specjax import InputError, theory
from tests.toys import P, Q


@pytest.mark.parametrize(
    ("alpha", "k", "operations", "speed"),
    [
        (0.6, 2, 1.53, 1.96),
        (0.7, 3, 1.58, 2.53),
        (0.8, 2, 1.23, 2.44),
        (0.8, 5, 1.63, 3.69),
        (0.9, 2, 1.11, 2.71),
        (0.9, 10, 1.60, 6.86),
    ],
)
def test_table_1(alpha, k, operations, speed):
    assert theory.operations_factor(alpha, k) == pytest.approx(operations, abs=0.005)
    assert theory.speedup(alpha, k, 0) == pytest.approx(speed, abs=0.005)


def test_table_4_and_the_best_k():
    expected = theory.speedup([0.75, 0.80, 0.82], 7, [0.02, 0.04, 0.11])
    np.testing.assert_allclose(expected, [3.16, 3.25, 2.50], atol=0.005)
    assert theory.best_k(0.75, 0.02) == 9
    assert theory.best_k(0.1, 0.2) == 0


def test_a_costly_verifying_pass_turns_the_gain_into_a_loss():
    assert theory.speedup(0.8, 4, 0.1) == pytest.approx(2.40, abs=0.005)
    assert theory.speedup(0.8, 4, 0.1, verify_cost=4) == pytest.approx(0.76, abs=0.005)


def test_the_ends_of_the_range():
    assert theory.expected_tokens([0, 1, 0.5], [4, 4, 0]).tolist() == [1, 5, 1]
    assert theory.oracle_tokens([0.75, 1]).tolist() == [4, np.inf]
    assert theory.guaranteed_speedup([0.5, 0.1], 0.2).tolist() == pytest.approx([1.25, 1])
    with pytest.raises(InputError, match="alpha"):
        theory.expected_tokens(1.1, 2)


def test_acceptance_rates():
    assert theory.acceptance_rate(P, Q) == pytest.approx(0.7)
    assert theory.lenient_acceptance_rate(P, Q, 0.5) == pytest.approx(0.9)
