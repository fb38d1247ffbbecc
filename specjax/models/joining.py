"""Fuses linear layers that share an input, such as queries, keys and values, into one matrix.

On an accelerator, separate layers would take a kernel each, or XLA would concatenate them again in
every forward pass.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding

from specjax.kernels.backend import CPU_XLA, Backend
from specjax.kernels.layouts import Weight
from specjax.models.layers import Linear, Norm, declared_weights
from specjax.models.partitioning import UNSPLIT, Partitioning


class Joined(nnx.Module):
    """Several linear layers as one matrix.

    Its outputs are ordered first by shard and then by layer, so fusing moves no weight to another
    device.

    Args:
        layers: The layers to fuse, by name.
        shards: The number of shards into which the mesh splits each layer's outputs.
    """

    def __init__(self, layers: dict[str, Linear], shards: int) -> None:
        self.names, self.shards = tuple(layers), shards
        self.sizes = tuple(layer.outputs for layer in layers.values())
        # Whisper's keys have no bias. They get zeros, in the shape of the last layer's.
        self.unbiased = tuple(name for name, layer in layers.items() if layer.bias is None)
        self.linear = copy.copy(layers[self.names[-1]])
        self.linear.outputs = sum(self.sizes)
        for name, from_end in _OUTPUT_AXES.items():
            if (last := getattr(self.linear, name)) is not None:
                own = (getattr(layer, name) for layer in layers.values())
                arrays = [_zeros_like(last) if one is None else one.get_value() for one in own]
                whole = _joined(arrays, arrays[0].ndim - from_end, shards)
                setattr(self.linear, name, nnx.Param(whole, logical_axes=last.logical_axes))

    def __call__(self, x: jax.Array, scale: jax.Array | None = None) -> list[jax.Array]:
        """Returns each layer's output. `scale` is as in `Linear`."""
        return self.split(self.linear(x, scale=scale), x.ndim - 1)

    def split(self, array: jax.Array, axis: int) -> list[jax.Array]:
        """Splits an array that has the fused outputs along `axis` into one for each layer."""
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        edges = list(itertools.accumulate(size // self.shards for size in self.sizes))[:-1]
        parts = jnp.split(array.reshape(*before, self.shards, -1, *after), edges, axis + 1)
        return [part.reshape(*before, -1, *after) for part in parts]


_OUTPUT_AXES = {"weight": 2, "bias": 1}  # Counted from the end, as layers may be stacked.


class Sublayer(nnx.Module):
    """The base class of attention and the MLP.

    Attributes:
        partitioning: How the weights are sharded. `Network.lay_out` sets it.
        backend: The kernels to use. `Network.lay_out` sets it.
        joined: The fused matrix, if there is one. It replaces the attributes that it names.
        joinable: The names of the linear layers that always get the same input.
        output_norm: A norm on the output, before it is added to the residual stream.
    """

    partitioning: Partitioning = UNSPLIT
    backend: Backend = CPU_XLA
    joined: Joined | None = None
    joinable: tuple[str, ...] = ()
    output_norm: Norm | None = None

    def linears(self, *names: str) -> tuple[Linear | Joined, ...]:
        """Returns the layers that compute the named outputs, with a fused matrix last."""
        fused = () if self.joined is None else self.joined.names
        apart = tuple(getattr(self, name) for name in names if name not in fused)
        return apart if self.joined is None or len(apart) == len(names) else (*apart, self.joined)

    def to_join(self) -> dict[str, Linear]:
        """Returns the layers to fuse, leaving out queries that have more shards than the keys."""
        layers = {name: getattr(self, name) for name in self.joinable}
        alike = {
            name: layer
            for name, layer in layers.items()
            if _shards(layer) == _shards(layers[self.joinable[-1]])
        }
        return alike if len(alike) > 1 else {}

    def join(self) -> None:
        """Fuses the layers in place. Their weights may have values or only shapes."""
        if layers := self.to_join():
            self.joined = Joined(layers, _shards(layers[self.joinable[-1]]))
            for name in layers:
                delattr(self, name)


def sublayers(network: nnx.Module) -> list[Sublayer]:
    """Returns every attention layer and MLP in a network."""
    return [node for _, node in nnx.iter_graph(network) if isinstance(node, Sublayer)]


def weights_apart(network: nnx.Module) -> dict[str, Weight]:
    """Returns each weight's value by its path, with fused matrices split into their layers."""
    weights = {path: one.get_value() for path, one in declared_weights(network).items()}
    for path, node in nnx.iter_graph(network):
        for kind, from_end in _OUTPUT_AXES.items() if isinstance(node, Joined) else ():
            owner = ".".join(map(str, path[:-1]))
            if (array := weights.pop(f"{owner}.joined.linear.{kind}", None)) is not None:
                parts = zip(node.names, node.split(array, array.ndim - from_end), strict=True)
                absent = node.unbiased if kind == "bias" else ()
                weights |= {f"{owner}.{n}.{kind}": part for n, part in parts if n not in absent}
    return weights


def _zeros_like(weight: nnx.Param) -> Any:
    value = weight.get_value()
    return value if isinstance(value, jax.ShapeDtypeStruct) else jnp.zeros_like(value)


def _shards(layer: Linear) -> int:
    """Returns the number of shards into which the mesh splits a layer's outputs."""
    weight = jax.tree.leaves(layer.weight.get_value())[0]
    if weight.sharding is None:
        return 1
    return layer.outputs // weight.sharding.shard_shape(weight.shape)[-2]


def _joined(weights: Sequence[Any], axis: int, shards: int) -> Any:
    """A quantized weight's arrays all have their outputs on `axis`."""
    return jax.tree.map(lambda *arrays: _interleaved(arrays, axis, shards), *weights)


def _interleaved(arrays: Sequence[Any], axis: int, shards: int) -> Any:
    first = arrays[0]
    if isinstance(first, jax.ShapeDtypeStruct):
        outputs = sum(array.shape[axis] for array in arrays)
        return first.update(shape=(*first.shape[:axis], outputs, *first.shape[axis + 1 :]))
    return _interleaver(axis, shards, first.sharding if first.committed else None)(arrays)


@functools.lru_cache(maxsize=32)
def _interleaver(axis: int, shards: int, sharding: Sharding | None) -> Callable[..., jax.Array]:
    def interleave(arrays: Sequence[jax.Array]) -> jax.Array:
        before, after = arrays[0].shape[:axis], arrays[0].shape[axis + 1 :]
        parts = [array.reshape(*before, shards, -1, *after) for array in arrays]
        return jnp.concatenate(parts, axis + 1).reshape(*before, -1, *after)

    return jax.jit(interleave, out_shardings=sharding)
