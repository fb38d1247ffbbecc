"""How many parameters a model has, and how many of them a decoding step reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.models.config import Config
from specjax.models.heads import HeadsConfig
from specjax.models.layers import declared_weights
from specjax.models.network import Network


def count_parameters(tree: object, beside: object = None) -> int:
    """Counts the numbers in a pytree, but not in the arrays that it shares with `beside`."""
    shared, count = set(map(id, jax.tree.leaves(beside))), 0
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Network)):
        if not (leaves := set(map(id, jax.tree.leaves(node))) - shared):
            continue
        shared |= leaves
        # A network that is packed for a kernel holds other arrays than those that it declares.
        arrays = node.config.build(jnp.float32) if isinstance(node, Network) else node
        count += sum(np.size(leaf) for leaf in jax.tree.leaves(arrays))
    return count


def is_read_in_a_step(path: str) -> bool:
    """Excludes the encoder and cross-attention's keys and values, which only prefill runs."""
    once = ".cross.key." in path or ".cross.value." in path
    return path.startswith(("blocks.", "head.")) and not once


def parameters_in_a_step(config: Config | HeadsConfig) -> int:
    """Counts the weights that predicting one token reads. Heads also read rows of the LM head."""
    network: Any = config.build(jnp.float32)
    sizes = {path: one.get_value().size for path, one in declared_weights(network).items()}
    if isinstance(config, HeadsConfig):
        borrowed = 0 if "head.weight" in sizes else len(config.vocabulary) * config.target.width
        return borrowed + sum(size for path, size in sizes.items() if "embedding" not in path)
    return sum(size for path, size in sizes.items() if is_read_in_a_step(path))
