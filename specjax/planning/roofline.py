"""ESTIMATES of a forward pass's time, from peak hardware figures and kernel counts.

docs/scaling.md gives the formula. Nothing is fitted to measurements, so real passes are slower, and
small ones most of all.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp

from specjax.models import Config, SpeechConfig
from specjax.models.layers import declared_weights
from specjax.models.partitioning import RULES, ways
from specjax.models.sizes import is_read_in_a_step
from specjax.planning.hardware import LAUNCH_SECONDS, Topology

# The kernels in a layer, for one token and for several. They can differ because XLA fuses more
# around a matrix-vector product.
T5_KERNELS, DECODER_KERNELS = (16, 20), (16, 16)
OTHER_KERNELS = 20


@dataclasses.dataclass(frozen=True)
class Roofline:
    """The roofline model of one language model. Its sizes and times are those of one device.

    Attributes:
        config: The model's dimensions.
        dtype: The dtype of its weights and KV cache.
        devices: The number of devices that its weights are sharded over (tensor parallelism).
    """

    config: Config
    dtype: str
    devices: int

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that a device holds."""
        return sum(count * size for count, size in self._shards.values())

    @functools.cached_property
    def step_bytes(self) -> int:
        """The bytes of weights that a device reads in a decoding step."""
        return sum(n * size for path, (n, size) in self._shards.items() if is_read_in_a_step(path))

    @property
    def all_reduces(self) -> int:
        """The all-reduces in a pass: after each attention and MLP, and for the embedding."""
        c = self.config
        attentions = (1 + c.is_encoder_decoder) * self._is_split(c.heads)
        return c.layers * (attentions + self._is_split(c.mlp_width)) + self.all_gathers

    @property
    def all_gathers(self) -> int:
        """The all-gathers in a pass: one for the logits, if the vocabulary is sharded."""
        return self._is_split(self.config.vocab_size)

    def cache_bytes(self, rows: int, keys: int) -> int:
        """Returns the size of the KV cache for `keys` tokens per row, an encoder's included."""
        keys += self._audio_keys
        return rows * keys * 2 * self._per_layer("key") * jnp.dtype(self.dtype).itemsize

    def kernels(self, tokens: int) -> int:
        """Estimates how many GPU kernels a pass takes, given its tokens over all rows."""
        for_one, for_several = T5_KERNELS if self.config.is_encoder_decoder else DECODER_KERNELS
        return self.config.layers * (for_one if tokens == 1 else for_several) + OTHER_KERNELS

    def seconds(
        self, topology: Topology, rows: int, tokens: int, keys: int, kernels: float | None = None
    ) -> float:
        """Estimates the time of one forward pass.

        Args:
            topology: The hardware.
            rows: The number of rows in one data-parallel shard of the batch.
            tokens: The number of new tokens in each row.
            keys: The number of tokens in each row's KV cache.
            kernels: The compiler's count of GPU kernels in the pass, if it is known.

        Returns:
            The time in seconds.
        """
        chip, count = topology.chip, rows * tokens
        launches = 0 if topology.is_tpu else (kernels or self.kernels(count)) * LAUNCH_SECONDS
        flops = chip.flops / (6 if self.dtype == "float32" else 1)  # Six bfloat16 passes.
        weights = self.step_bytes / jnp.dtype(self.dtype).itemsize
        matmuls = max(self.step_bytes / chip.bandwidth, 2 * count * weights / flops)
        attention = max(
            self.cache_bytes(rows, keys) / chip.bandwidth,
            4 * count * (keys + self._audio_keys) * self._per_layer("query") / flops,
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

    @property
    def _audio_keys(self) -> int:
        return self.config.frames // 2 if isinstance(self.config, SpeechConfig) else 0

    def _is_split(self, pieces: int) -> bool:
        return ways(pieces, self.devices) > 1

    def _per_layer(self, projection: str) -> int:
        """Returns a device's output channels of that projection, summed over the layers."""
        weights, _ = self._shards[f"blocks.0.attention.{projection}.weight"]
        return self.config.layers * weights // self.config.width

    @functools.cached_property
    def _shards(self) -> dict[str, tuple[int, int]]:
        """For each weight, how many of its elements a device holds, and the bytes of each."""
        shards = {}
        for path, weight in declared_weights(self.config.build(jnp.dtype(self.dtype))).items():
            axes = zip(weight.logical_axes, weight.pieces, strict=True)
            parts = math.prod(
                ways(n, self.devices) for axis, n in axes if RULES.get(axis) == "model"
            )
            shards[path] = (weight.get_value().size // parts, weight.get_value().dtype.itemsize)
        return shards
