"""The host's part of a guided round: hints before the draft, and a grammar's masks after it."""

from collections.abc import Sequence

import jax
import numpy as np

from specjax.core import State, Tokens
from specjax.engine.grammar import mask_words
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import HINT
from specjax.engine.programs import Variant
from specjax.engine.request_state import RequestState

SHORTEST_HINT = 2  # Where it takes the place of a drafter's own draft.


def guided_round(
    runner: ModelRunner, state: State, variant: Variant, slots: Sequence[RequestState | None]
) -> tuple[State, jax.Array]:
    """Does `ModelRunner.decode` for one round, once the host has read all the earlier ones."""
    running = {slot: one for slot, one in enumerate(slots) if one and one.completion is None}
    hints: list[list[int]] = [[] for _ in slots]
    for slot, one in running.items():
        if len(hint := one.hint()[:HINT]) >= (1 if runner.drafter is None else SHORTEST_HINT):
            hints[slot] = hint
    state, draft, nodes = runner.propose(state, variant, np.array(list(map(bool, hints))))

    size = max(0 if draft is None else draft.tokens.shape[1], HINT * any(hints))
    allowed = np.full((len(slots), size + 1, mask_words(runner.vocab_size)), 2**32 - 1, np.uint32)
    for slot, one in running.items():
        if one.constraint is not None:
            own = (hints[slot], range(HINT)) if hints[slot] else nodes[slot]
            one.constraint.fill(allowed[slot], *own)
    padded = Tokens.of(hints, HINT) if any(hints) else None
    return runner.conclude(state, variant, draft, padded, allowed)
