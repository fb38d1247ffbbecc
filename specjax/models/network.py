"""What models and trained heads have in common: a config, and declared weights on a mesh."""

from typing import Any

from flax import nnx

from specjax.models.attention import Attention
from specjax.models.blocks import Stacked, Unrolled
from specjax.models.layers import declared_weights
from specjax.models.mlp import MLP
from specjax.models.partitioning import UNSPLIT, Partitioning


class Network(nnx.Module):
    config: Any  # `config.build(dtype)` gives the network, with shapes only.
    partitioning: Partitioning = UNSPLIT

    def fuse_attention(self) -> None:
        for _, node in nnx.iter_graph(self):
            if isinstance(node, Attention):
                node.fused = True

    def partition(self, partitioning: Partitioning) -> None:
        """Lays out one that has no values yet: each weight's declaration gets its sharding."""
        if partitioning.mesh is None:
            return
        for name, blocks in list(vars(self).items()):
            if isinstance(blocks, Unrolled) and partitioning.stacks_layers:
                setattr(self, name, Stacked.declared_like(blocks))
        for _, node in list(nnx.iter_graph(self)):
            if isinstance(node, Network | Attention | MLP):
                node.partitioning = partitioning
        for weight in declared_weights(self).values():
            sharding = partitioning.sharding(weight.logical_axes, weight.pieces)
            weight.set_value(weight.get_value().update(sharding=sharding))
