"""LOSSY verifiers: their output does not follow the target. Nothing uses them unless asked to."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax.core import rows
from specjax.core.records import Draft, Verdict
from specjax.core.sampling import draw
from specjax.core.verifiers import verify_tokens
from specjax.errors import InputError

__all__ = ["Lenient", "Simulated"]


@dataclasses.dataclass(frozen=True)
class Lenient:
    """Appendix A.5 of Leviathan et al., for sampling: keep x with probability min(1, p / (l q)).

    No token is emitted with probability above p / l. The correction comes from max(p - l q, 0). A
    greedy row's p is one-hot, so lenience does not change it.
    """

    lenience: float

    def __post_init__(self) -> None:
        if not 0 < self.lenience <= 1:
            raise InputError(f"lenience must be above 0 and at most 1, not {self.lenience}")

    def __call__(self, key: jax.Array, draft: Draft, target_probs: jax.Array) -> Verdict:
        return verify_tokens(key, draft.replace(probs=self.lenience * draft.probs), target_probs)


@dataclasses.dataclass(frozen=True)
class Simulated:
    """Accepts each token with probability `alpha`, whatever it is, to time random weights."""

    alpha: float

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise InputError(f"alpha must be from 0 to 1, not {self.alpha}")

    def __call__(self, key: jax.Array, draft: Draft, target_probs: jax.Array) -> Verdict:
        n = self._num_accepted(key, draft)
        return Verdict(n, draw(jax.random.split(key)[1], target_probs[n]))

    def greedy(self, key: jax.Array, draft: Draft, best: jax.Array) -> Verdict:
        n = self._num_accepted(key, draft)
        return Verdict(n, rows.pick(best, n))

    def _num_accepted(self, key: jax.Array, draft: Draft) -> jax.Array:
        failed = jax.random.uniform(jax.random.split(key)[0], draft.tokens.shape) >= self.alpha
        return jnp.minimum(rows.first_true(failed), draft.length)
