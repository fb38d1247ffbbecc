"""Which of a cache's T slots each of N queries attends to."""

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import rows


class AttentionMask(struct.PyTreeNode):
    """A query sees its row's first `length` slots, and part of the block that follows them.

    With neither `causal` nor `block` there is no block, as in an encoder or in cross-attention.
    """

    real: jax.Array  # [B, N] bool; padding sees nothing
    length: jax.Array  # [B] int32
    block: jax.Array | None = None  # [B, N, M] bool: query n sees slot length + m. Any pattern.
    window_start: jax.Array | None = None  # [B, N]: no earlier slot is seen
    causal: bool = struct.field(pytree_node=False, default=False)  # Sees up to slot length + n.

    def span(self) -> tuple[jax.Array, jax.Array]:
        """[B, N] each: every slot that a query sees is from the first and below the second."""
        width = 0 if self.block is None else self.block.shape[-1]
        in_block = 1 + jnp.arange(self.real.shape[1]) if self.causal else width
        stop = jnp.where(self.real, self.length[:, None] + in_block, 0)
        return jnp.zeros_like(stop) if self.window_start is None else self.window_start, stop

    def dense(self, slots: int) -> jax.Array:
        """[B, N, T] bool. Every layer asks for the same, so the compiler works it out once."""
        (start, stop), slot = self.span(), jnp.arange(slots)
        seen = (slot >= start[..., None]) & (slot < stop[..., None])
        if self.block is None:
            return seen
        in_block = slot - self.length[:, None]
        return seen & ((in_block < 0)[:, None] | rows.take(self.block.mT, in_block).mT)
