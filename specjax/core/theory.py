"""The formulas of Leviathan, Kalman and Matias (2023), which treat acceptances as independent.

`alpha` is the chance that a drafted token is accepted, `k` the draft length (the paper's γ), and
`c` the time of a draft step over that of a target step. All but `best_k` broadcast over arrays.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specjax.errors import InputError

__all__ = [
    "acceptance_rate",
    "best_k",
    "expected_tokens",
    "guaranteed_speedup",
    "lenient_acceptance_rate",
    "operations_factor",
    "oracle_tokens",
    "round_cost",
    "speedup",
]

Values = NDArray[np.float64]


def acceptance_rate(p: ArrayLike, q: ArrayLike) -> Values:
    """β = Σ min(p, q) over the last axis, which is 1 - TV (Theorem 3.5). α is its mean."""
    return np.minimum(p, q).sum(-1)


def expected_tokens(alpha: ArrayLike, k: ArrayLike) -> Values:
    """Tokens per round, (1 - α^(k+1)) / (1 - α) (Equation 1)."""
    alpha, k = np.asarray(alpha, float), np.asarray(k, float)
    if not (np.all((alpha >= 0) & (alpha <= 1)) and np.all(k >= 0)):
        raise InputError(f"alpha must be from 0 to 1 and k at least 0, not {alpha} and {k}")
    certain = alpha == 1
    return np.where(certain, k + 1, (1 - alpha ** (k + 1)) / np.where(certain, 1, 1 - alpha))[()]


def oracle_tokens(alpha: ArrayLike) -> Values:
    """1 / (1 - α): tokens per round if every draft ran just up to its first rejection."""
    with np.errstate(divide="ignore"):
        return 1 / (1 - np.asarray(alpha, float))


def round_cost(k: ArrayLike, c: ArrayLike, verify_cost: ArrayLike = 1.0) -> Values:
    """A round's time in plain steps. The paper takes the verifying pass to cost one."""
    return np.asarray(k, float) * np.asarray(c, float) + np.asarray(verify_cost, float)


def speedup(alpha: ArrayLike, k: ArrayLike, c: ArrayLike, verify_cost: ArrayLike = 1.0) -> Values:
    """The gain in wall time: Theorem 3.8, when `verify_cost` is 1."""
    return expected_tokens(alpha, k) / round_cost(k, c, verify_cost)


def guaranteed_speedup(alpha: ArrayLike, c: ArrayLike) -> Values:
    """(1 + α) / (1 + c), which the best k reaches if α > c (Corollary 3.9); otherwise 1."""
    return np.maximum(speedup(alpha, 1, c), 1)


def operations_factor(alpha: ArrayLike, k: ArrayLike, c_hat: ArrayLike = 0.0) -> Values:
    """The growth in arithmetic (Theorem 3.11); `c_hat` is the draft's over the target's."""
    return round_cost(k, c_hat, np.add(k, 1)) / expected_tokens(alpha, k)


def best_k(alpha: float, c: float, max_k: int = 64) -> int:
    """The smallest draft length with the highest speed-up; 0 if speculation cannot pay."""
    return int(np.argmax(speedup(alpha, np.arange(max_k + 1), c)))


def lenient_acceptance_rate(p: ArrayLike, q: ArrayLike, lenience: float) -> Values:
    """Σ min(p / l, q): β under the lossy rule of Appendix A.5."""
    if not 0 < lenience <= 1:
        raise InputError(f"lenience must be above 0 and at most 1, not {lenience}")
    return acceptance_rate(np.divide(p, lenience), q)
