"""A round in two halves, between which the host looks at the draft.

The host can then say which tokens a grammar allows at every node, and can give some rows a draft
of its own, a hint. Masking p at every node keeps the output exact, whatever was drafted.
"""

import jax
import jax.numpy as jnp

from specjax.core import loop
from specjax.core.protocols import Drafter, Model, Verifier
from specjax.core.records import Draft, Tokens
from specjax.core.state import State
from specjax.core.stopping import Finish
from specjax.core.traits import is_coupled
from specjax.core.verifiers import verify_gumbel


def propose(
    target: Model, drafter: Drafter, state: State, hinted: jax.Array, verifier: Verifier
) -> tuple[Draft, State]:
    """Drafts for the rows that are not `hinted` [B].

    Those are named before anything is drawn, as a choice that saw the draft would not be exact.
    """
    resting = state.replace(finish=jnp.where(hinted, Finish.STOP, state.finish))
    draft, resting = loop.propose(target, drafter, resting, is_coupled(verifier))
    return draft, resting.replace(finish=state.finish)


def conclude(
    target: Model,
    drafter: Drafter | None,
    state: State,
    draft: Draft | None,
    hints: Tokens | None,
    allowed: jax.Array,
    verifier: Verifier,
) -> State:
    """Scores, verifies and commits.

    Args:
        target: The model whose masked distribution the output follows.
        drafter: What has proposed `draft`, or None for plain decoding.
        state: The state from `propose`. Its buffers need room for H more tokens than usual.
        draft: The draft from `propose`, or None for plain decoding.
        hints: Chains [B, H] that replace the draft where they are not empty; or None if all are.
        allowed: As in `Draft`. With hints, N is the larger of H and the draft's own.
        verifier: The acceptance rule.

    Returns:
        The next state.
    """
    if draft is None:  # This rule draws the very tokens that plain decoding would.
        draft, verifier = loop.propose(target, None, state)[0], verify_gumbel
    if hints is not None:
        hinted = hints.length > 0
        draft = draft.replaced_by(Draft(hints.ids, None, hints.length), hinted, target.vocab_size)
        draft = draft.replace(hinted=hinted)
    return loop.after_drafting(target, drafter, state, draft.replace(allowed=allowed), verifier)
