"""DDTree (Ringel and Romano, 2026): the best draft tree from one pass of a block predictor."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core import Draft, Tokens, Turn, rows
from specjax.core.sampling import penalise, soft_distribution
from specjax.drafters.acceptance import acceptance_log_probs
from specjax.drafters.dynamic_tree import DynamicTreeDrafter


class BlockTreeDrafter(DynamicTreeDrafter):
    """Drafts the `size` prefixes of highest value, for a predictor that `ignores_path`.

    All nodes of one depth share their logits, so the search is exhaustive and takes one call of the
    predictor. Nodes are valued and picked as in `DynamicTreeDrafter`, so it preserves the target's
    distribution. Penalties count the committed text alone, which can only cost acceptance.
    """

    def propose(self, state: Any, turn: Turn) -> tuple[Draft, Any]:
        """Returns a tree with `tokens` [B, size] and no `probs`, and the predictor's state."""
        first = cast(jax.Array, np.int32(0))  # A static index.
        root = jnp.repeat(turn.history.tokens.last[:, None], self.depth, axis=1)
        logits, state, cache = self.predictor.extend(
            state, turn, Tokens(root, turn.running * self.depth), first
        )

        def best_tokens(keys: jax.Array, logits: jax.Array) -> tuple[jax.Array, ...]:
            logits = penalise(logits[:, None], turn.sampling, turn.history)
            estimates = acceptance_log_probs(turn.replace(keys=keys[:, None]), first, logits)[:, 0]
            log_prob, token = rows.largest(estimates, self.size)
            q = jnp.zeros(token.shape)
            if turn.sampling.details:
                q = rows.take(soft_distribution(logits, turn.sampling)[:, 0], token)
            return log_prob, token, q

        log_probs, tokens, qs = jax.vmap(best_tokens, 1)(turn.keys[:, : self.depth], logits)
        value, levels = jnp.where(turn.running[:, None], 0.0, -jnp.inf), []
        for level in range(self.depth):
            sums = value[:, :, None] + log_probs[level][:, None]
            value, best = rows.largest(sums.reshape(len(sums), -1), self.size)
            value = jnp.where(value > self.floor, value, -jnp.inf)
            above, rank = jnp.divmod(best, self.size)
            parent = above + (1 + (level - 1) * self.size if level else 0)
            token, q = rows.take(tokens[level], rank), rows.take(qs[level], rank)
            levels.append((value, token, parent, q))
        candidates = (jnp.concatenate(one, axis=1) for one in zip(*levels, strict=True))
        return self.pruned(turn, cache, *candidates), state
