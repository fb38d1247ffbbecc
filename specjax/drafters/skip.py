"""The target as its own draft, with sublayers left out (Zhang et al., 2023)."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Model, Outcome, Prefill, Tokens, Tree, Turn
from specjax.errors import InputError
from specjax.models import Transformer
from specjax.models.blocks import SUBLAYERS

LETTERS = "".join(name[0] for name in SUBLAYERS)
Skipped = tuple[tuple[bool, ...], ...]  # For each layer, a flag for each of `SUBLAYERS`.


class SkipPredictor(struct.PyTreeNode):
    """It has no weights and no cache: it reads the target's, and writes in its pending slots.

    The verifying pass then writes over those, so the target never sees what was skipped.
    """

    skipped: Skipped = struct.field(pytree_node=False)
    hidden_layers = ()

    def init(self, prompt: Tokens, target: Prefill, room: int) -> None:
        return None

    def extend(
        self, state: None, turn: Turn, nodes: Tokens, offset: jax.Array, tree: Tree | None = None
    ) -> tuple[jax.Array, None, Any]:
        output, cache = skippable(turn.target).extend(
            turn.cache, nodes, offset, tree, skipped=jnp.array(self.skipped)
        )
        return output.logits, state, cache

    def update(self, state: None, outcome: Outcome) -> None:
        return state


def skippable(target: Model) -> Transformer:
    if not isinstance(target, Transformer):
        raise InputError(f"skip needs one of specjax's own models, not a {type(target).__name__}")
    return target


def parse_skipped(text: str, layers: int) -> Skipped:
    """`3,5a,7-9m,20-`: layers from 0, or ranges; a, c and m name attention, cross and the MLP."""
    flags = np.zeros((layers, len(SUBLAYERS)), bool)
    for part in text.split(","):
        if not (found := re.fullmatch(rf"([0-9]+)(-([0-9]*))?([{LETTERS}]*)", part.strip())):
            raise InputError(
                f"cannot read {part!r} in skip:{text}; write it like skip:3,5a,7-9m or skip:12-"
            )
        first = int(found[1])
        last = int(found[3] or layers - 1) if found[2] else first
        if found[3] and first > last:
            raise InputError(f"skip:{part} runs backwards; write {last}-{first}")
        if not first <= last < layers:
            raise InputError(f"skip:{part} is not within the target's layers, 0 to {layers - 1}")
        flags[first : last + 1, [LETTERS.index(letter) for letter in found[4] or LETTERS]] = True
    return tuple(map(tuple, flags.tolist()))


def describe_skipped(skipped: Skipped) -> str:
    """As `parse_skipped` reads it."""
    letters = ("".join(np.array([*LETTERS])[list(flags)]) for flags in skipped)
    return ",".join(f"{layer}{own}" for layer, own in enumerate(letters) if own)
