"""ESTIMATES of a pass's time, from peak figures and kernel counts; the manual has the model.

Nothing is fitted to a measurement. Real passes are slower, the small ones most of all.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp

from specjax.models import Config, T5Config
from specjax.models.layers import declared_weights
from specjax.models.partitioning import RULES, ways
from specjax.planning.hardware import LAUNCH_SECONDS, Topology

# In a layer, for one token and for several: XLA fuses more around a matrix times a vector.
T5_KERNELS, DECODER_KERNELS = (16, 20), (16, 16)
OTHER_KERNELS = 20


@dataclasses.dataclass(frozen=True)
class Roofline:
    """One model, whose weights are split over so many `devices`."""

    config: Config
    dtype: str
    devices: int

    @property
    def weight_bytes(self) -> int:
        return sum(count * size for count, size in self._shards.values())

    @functools.cached_property
    def step_bytes(self) -> int:
        """The weights that a device reads in a decoding step."""
        return sum(n * size for path, (n, size) in self._shards.items() if _is_read_in_a_step(path))

    @property
    def all_reduces(self) -> int:
        """Megatron's, in one pass: after attention, after the MLP, and for the embedding."""
        c = self.config
        attentions = (1 + isinstance(c, T5Config)) * self._is_split(c.heads)
        return c.layers * (attentions + self._is_split(c.mlp_width)) + self.all_gathers

    @property
    def all_gathers(self) -> int:
        return self._is_split(self.config.vocab_size)

    def cache_bytes(self, rows: int, keys: int) -> int:
        """For `keys` tokens a row; an encoder's count too."""
        return rows * keys * 2 * self._per_layer("key") * jnp.dtype(self.dtype).itemsize

    def kernels(self, tokens: int) -> int:
        """About what the CUDA compiler makes of a pass with so many tokens in all."""
        for_one, for_several = T5_KERNELS if isinstance(self.config, T5Config) else DECODER_KERNELS
        return self.config.layers * (for_one if tokens == 1 else for_several) + OTHER_KERNELS

    def seconds(
        self, topology: Topology, rows: int, tokens: int, keys: int, kernels: float | None = None
    ) -> float:
        """`kernels` is the compiler's count, if there is one."""
        chip, count = topology.chip, rows * tokens
        launches = 0 if topology.is_tpu else (kernels or self.kernels(count)) * LAUNCH_SECONDS
        flops = chip.flops / (6 if self.dtype == "float32" else 1)  # Six bfloat16 passes.
        weights = self.step_bytes / jnp.dtype(self.dtype).itemsize
        matmuls = max(self.step_bytes / chip.bandwidth, 2 * count * weights / flops)
        attention = max(
            self.cache_bytes(rows, keys) / chip.bandwidth,
            4 * count * keys * self._per_layer("query") / flops,
        )
        return (
            matmuls
            + attention
            + launches
            + self.all_reduces * 2 * self._transfer(topology, count * self.config.width)
            + self.all_gathers * self._transfer(topology, count * self.config.vocab_size)
        )

    def _transfer(self, topology: Topology, floats: int) -> float:
        chip, share = topology.chip, 1 - 1 / self.devices
        latency = topology.hops(self.devices) * chip.hop_seconds
        return latency + 4 * floats * share / chip.link_bandwidth

    def _is_split(self, pieces: int) -> bool:
        return ways(pieces, self.devices) > 1

    def _per_layer(self, projection: str) -> int:
        """A device's outputs of that projection, summed over the layers."""
        weights, _ = self._shards[f"blocks.0.attention.{projection}.weight"]
        return self.config.layers * weights // self.config.width

    @functools.cached_property
    def _shards(self) -> dict[str, tuple[int, int]]:
        """How many of each weight's values a device holds, and their size."""
        shards = {}
        for path, weight in declared_weights(self.config.build(jnp.dtype(self.dtype))).items():
            axes = zip(weight.logical_axes, weight.pieces, strict=True)
            parts = math.prod(
                ways(n, self.devices) for axis, n in axes if RULES.get(axis) == "model"
            )
            shards[path] = (weight.get_value().size // parts, weight.get_value().dtype.itemsize)
        return shards


def _is_read_in_a_step(path: str) -> bool:
    """The encoder, and the keys and values of its output, belong to prefill."""
    once = ".cross.key." in path or ".cross.value." in path
    return path.startswith(("blocks.", "head.")) and not once
