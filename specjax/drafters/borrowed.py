"""The parts of a target that trained heads use as their own."""

from typing import Self

import numpy as np
from flax import struct
from jax.typing import DTypeLike

from specjax.drafters.trimmed import TrimmedHead
from specjax.models import Transformer
from specjax.models.heads import HeadsConfig


class Borrowed(struct.PyTreeNode):
    """Only the trimmed head takes memory; the rest are the target's own arrays."""

    shell: Transformer  # Its embedding, head and positions.
    head: TrimmedHead

    @classmethod
    def of(cls, target: Transformer, config: HeadsConfig, plain: DTypeLike | None = None) -> Self:
        """`plain` is as for `TrimmedHead.of`."""
        config.require_fit(getattr(target, "config", target))
        head = TrimmedHead.of(target, np.array(config.vocabulary, np.int32), plain)
        return cls(target.without_layers(), head)
