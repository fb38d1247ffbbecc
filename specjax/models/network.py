"""What models and trained heads have in common: a config, and declared weights on a mesh."""

from typing import Any

from flax import nnx

from specjax.kernels.backend import CPU_XLA, Backend
from specjax.models.blocks import Stacked, Unrolled
from specjax.models.joining import sublayers
from specjax.models.layers import declared_weights
from specjax.models.partitioning import UNSPLIT, Partitioning


class Network(nnx.Module):
    config: Any  # `config.build(dtype)` gives the network, with shapes only.
    partitioning: Partitioning = UNSPLIT
    backend: Backend = CPU_XLA

    def lay_out(self, partitioning: Partitioning, backend: Backend, stacked: bool) -> None:
        """For one that has no values yet. On a mesh, each weight is given its sharding."""
        if (partitioning, backend) == (self.partitioning, self.backend):
            return  # It keeps the very structure that `config.build` gives.
        for name, blocks in list(vars(self).items()):
            if isinstance(blocks, Unrolled) and stacked:
                setattr(self, name, Stacked.declared_like(blocks))
        self.partitioning, self.backend = partitioning, backend
        for sublayer in sublayers(self):
            sublayer.partitioning, sublayer.backend = partitioning, backend
        for weight in declared_weights(self).values() if partitioning.mesh else ():
            sharding = partitioning.sharding(weight.logical_axes, weight.pieces)
            weight.set_value(weight.get_value().update(sharding=sharding))
