"""An ESTIMATE of whether a trained draft is faster than plain decoding."""

import jax
import numpy as np

from specjax import defaults
from specjax.core import theory
from specjax.drafters.heads.registry import import_method
from specjax.models import Config
from specjax.models.heads import HeadsConfig
from specjax.models.sizes import parameters_in_a_step

BLOCK_TOKENS = 3
PAYS_FROM = 1.1  # A smaller gain than this is within the estimate's error.
# What each drafted token adds to a round beyond the draft's weights, in plain steps. On a CPU that
# is mostly a longer verifying pass, and on an accelerator the launches of the draft's kernels.
CPU_TOKEN_COST, ACCELERATOR_TOKEN_COST = 0.15, 0.05


def estimated_speedup(alpha: float, draft: Config | HeadsConfig, target: Config) -> float:
    """Returns Theorem 3.8's speed-up at the best short K, with c from the weights in a step.

    Heads are accepted less often the deeper they draft, so they are credited with two tokens,
    or with three if one pass drafts a block.
    """
    c = parameters_in_a_step(draft) / parameters_in_a_step(target)
    token_cost = CPU_TOKEN_COST if jax.default_backend() == "cpu" else ACCELERATOR_TOKEN_COST
    most = min(2, draft.depth) if isinstance(draft, HeadsConfig) else defaults.AUTO_K
    is_block = isinstance(draft, HeadsConfig) and import_method(draft.method).drafts_a_block
    ks = np.arange(1, 1 + (min(BLOCK_TOKENS, vars(draft)["depth"]) if is_block else most))
    costs = token_cost + c / (ks if is_block else 1)  # A block's one pass serves all K.
    return float(theory.speedup(min(alpha, 1.0), ks, costs).max())
