"""Turns trained heads into a predictor."""

import dataclasses
import logging

import jax
from flax import nnx

from specjax.checkpoints.fill import checksum
from specjax.core import Model
from specjax.drafters import Borrowed, Predictor
from specjax.drafters.heads.registry import import_method
from specjax.errors import InputError
from specjax.models.heads import Heads, HeadsConfig

logger = logging.getLogger(__name__)


def greatest_depth(config: object) -> int | None:
    """Returns how many tokens ahead the model or heads of a config can predict; None is any."""
    if isinstance(config, HeadsConfig) and import_method(config.method).fixed_depth:
        return config.depth
    return None


def heads_predictor(heads: Heads, target: Model, depth: int) -> Predictor:
    """Joins trained heads to their target.

    Args:
        heads: The loaded heads.
        target: The model to draft for.
        depth: How many tokens ahead to draft.

    Returns:
        The predictor.

    Raises:
        InputError: The heads do not fit the target, or cannot reach that depth.
    """
    config, method = heads.config, import_method(heads.config.method)
    borrowed = Borrowed.of(target, config)
    norm = borrowed.shell.final_norm
    has_values = isinstance(norm.weight.get_value(), jax.Array)
    if has_values and config.target_checksum not in (None, checksum(norm)):
        logger.warning(
            "The draft was trained for %s, whose weights are not this target's. The output "
            "stays exact, but few tokens may be accepted",
            config.target_name,
        )
    if method.fixed_depth:
        if depth > config.depth:
            raise InputError(
                f"these {config.method} heads draft at most {config.depth} tokens ahead, so k "
                f"cannot be {depth}"
            )
        heads = nnx.clone(heads)
        heads.config = dataclasses.replace(config, depth=depth)
    return method.predictor(heads, borrowed)
