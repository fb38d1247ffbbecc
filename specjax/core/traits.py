"""The optional members of models, drafters and verifiers, and their defaults.

An implementation defines only those that it needs, as attributes or properties. All other code
reads them through the functions here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from specjax.core.protocols import AdaptiveDrafter, Drafter, Model, Verifier
from specjax.core.records import Draft, Verdict

Traits = TypeVar("Traits")


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    """The optional members of a `Model`.

    Attributes:
        straight_line: A round with this target must have no loop and no branch, since each of
            them would make a GPU wait for the host.
        takes_only: `extend` accepts `only` [B, n], and computes logits at those places alone.
        resizable: Its cache stays valid under `row_state.resize`. A longer request can then join
            a running batch; otherwise it waits for the running rows to end.
    """

    straight_line: bool = False
    takes_only: bool = False
    resizable: bool = False


@dataclasses.dataclass(frozen=True)
class DrafterTraits:
    """The optional members of a `Drafter`.

    Attributes:
        depth: K, the most tokens on one path of a draft. It defaults to `size`.
        verifier: The verifier that suits this drafter best.
        remember: Given its state once some rows have ended, returns the drafter for later rows.
            It is called only under a coupled verifier.
        remember_output: Given a finished row's tokens before its output, and the output, returns
            the drafter for later rounds. It too is called only under a coupled verifier.
        often_empty: Under a coupled verifier, a round with no draft may become a plain step, whose
            `Outcome` has N = 0.
        budgeted_steps: For a drafter that takes one step for each token that `Turn.budget` allows,
            the most steps that it takes.
        predictor: The `Predictor` that it grows its drafts from.
        with_depth: Given a smaller K, returns a drafter that proposes the same first K tokens.
        replayable: It drafts a chain of `depth` tokens, has `with_depth`, and reads no hidden
            states; and each token is the one that it would draft first, had those before it been
            committed. Its rounds for every K then follow from one decoding.
        with_tree: Given a `TreeShape`, returns a drafter that fills it, or None if it cannot.
        auto_drafter: The drafter itself, if it sizes its drafts by what they cost.
    """

    depth: int
    verifier: Verifier | None = None
    remember: Callable[[Any], Drafter] | None = None
    remember_output: Callable[[Sequence[int], Sequence[int]], Drafter] | None = None
    often_empty: bool = False
    budgeted_steps: int = 0
    predictor: Any = None
    with_depth: Callable[[int], Drafter] | None = None
    replayable: bool = False
    with_tree: Callable[[Any], Drafter | None] | None = None
    auto_drafter: AdaptiveDrafter | None = None


@dataclasses.dataclass(frozen=True)
class VerifierTraits:
    """The optional members of a `Verifier`.

    Attributes:
        coupled: It gets N + 1 keys, one for each place after the root. They depend only on the
            row's seed and the position, and the drafter has the same keys. The output then does
            not depend on the draft, which may also be narrower than N.
        greedy: The same rule, given the best tokens [N + 1] in place of p. Programs that are
            compiled for greedy rows alone use it.
    """

    coupled: bool = False
    greedy: Callable[[jax.Array, Draft, jax.Array], Verdict] | None = None


def model_traits(model: Model) -> ModelTraits:
    """Returns the model's optional members, with defaults for those that it lacks."""
    return traits_of(model, ModelTraits())


def drafter_traits(drafter: Drafter | None) -> DrafterTraits:
    """Returns the drafter's optional members. None, which is plain decoding, has depth 0."""
    return traits_of(drafter, DrafterTraits(0 if drafter is None else drafter.size))


def verifier_traits(verifier: Verifier) -> VerifierTraits:
    """Returns the verifier's optional members, with defaults for those that it lacks."""
    return traits_of(verifier, VerifierTraits())


def is_straight_line(target: Model) -> bool:
    """Returns whether rounds with this target must have no loop and no branch."""
    return model_traits(target).straight_line


def is_coupled(verifier: Verifier) -> bool:
    """Returns whether the verifier shares its keys with the drafter."""
    return verifier_traits(verifier).coupled


def depth_of(drafter: Drafter | None) -> int:
    """Returns K, the most tokens on one path of a draft."""
    return drafter_traits(drafter).depth


def learns(drafter: Drafter | None) -> bool:
    """Returns whether the drafter keeps anything from one request for the next."""
    traits = drafter_traits(drafter)
    return bool(traits.remember or traits.remember_output)


def without_auto(drafter: Drafter) -> Drafter:
    """Returns the drafter whose drafts an adaptive one cuts, and any other drafter as it is."""
    adaptive = drafter_traits(drafter).auto_drafter
    return drafter if adaptive is None else adaptive.inner


def traits_of(implementation: object, defaults: Traits) -> Traits:
    """Returns the record `defaults`, with every field that `implementation` defines replaced."""
    fields = vars(defaults).items()
    return type(defaults)(**{name: getattr(implementation, name, value) for name, value in fields})
