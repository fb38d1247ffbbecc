"""The pure layer: explicit weights, keys and state; no I/O and no host round trip.

Shapes use B for the batch, K for the draft's depth, N for its tokens (K in a chain), T for a
sequence's slots and V for the target's vocabulary. p is the target's distribution, q the draft's.
"""

from specjax.core.loop import decode, run, start, step
from specjax.core.protocols import Drafter, Model, Turn, Verifier
from specjax.core.records import (
    Draft,
    History,
    Outcome,
    Output,
    Prefill,
    Tokens,
    Tree,
    Verdict,
)
from specjax.core.sampling import Sampling, distribution, draw
from specjax.core.state import Log, Origin, State
from specjax.core.stopping import Finish, Stopping
from specjax.core.verifiers import verify_block, verify_gumbel, verify_tokens

__all__ = [
    "Draft",
    "Drafter",
    "Finish",
    "History",
    "Log",
    "Model",
    "Origin",
    "Outcome",
    "Output",
    "Prefill",
    "Sampling",
    "State",
    "Stopping",
    "Tokens",
    "Tree",
    "Turn",
    "Verdict",
    "Verifier",
    "decode",
    "distribution",
    "draw",
    "run",
    "start",
    "step",
    "verify_block",
    "verify_gumbel",
    "verify_tokens",
]
