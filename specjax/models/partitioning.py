"""How a model lies on a (data, model) mesh: one table, from logical axes to the mesh's."""

import dataclasses
import functools
import itertools
import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.errors import InputError

MESH_AXES = ("data", "model")
# Megatron's scheme: a pair of matmuls is split between them, and costs one all-reduce. Axes that
# are not listed, such as `embed` and `layer`, stay whole.
RULES = {"batch": "data", "heads": "model", "kv_heads": "model", "mlp": "model", "vocab": "model"}


def _prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if smallest is None else [smallest, *_prime_factors(number // smallest)]


def ways(pieces: int, devices: int) -> int:
    """Into how many parts `devices` split so many heads or rows; devices beyond those hold copies.

    Always by their first factors, so that a query head lies where its key head does.
    """
    products = itertools.accumulate(_prime_factors(devices), operator.mul)
    return max((parts for parts in products if pieces % parts == 0), default=1)


@dataclasses.dataclass(frozen=True)
class Partitioning:
    """With no mesh, everything stays where JAX puts it."""

    mesh: Mesh | None = None
    replicated: bool = False  # Every device holds all weights, and only the batch is split.

    def __post_init__(self) -> None:
        if self.mesh is not None and self.mesh.axis_names != MESH_AXES:
            raise InputError(f"a mesh needs the axes {MESH_AXES}, not {self.mesh.axis_names}")

    @property
    def row_groups(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape["data"]

    @property
    def splits_weights(self) -> bool:
        return self.mesh is not None and self.mesh.shape["model"] > 1 and not self.replicated

    @property
    def stacks_layers(self) -> bool:
        """Not on a GPU, where XLA may copy a layer out of its stack before multiplying by it."""
        return self.mesh is not None and self.mesh.devices.flat[0].platform != "gpu"

    def sharding(self, axes: tuple[str | None, ...], pieces: tuple[int, ...]) -> NamedSharding:
        """For an array with these leading logical axes, and so many pieces along each."""
        spec = (self._split_over(*pair) or None for pair in zip(axes, pieces, strict=False))
        return NamedSharding(self._factored, PartitionSpec(*spec))

    def constrain(self, tree: Any, *axes: str | None) -> Any:
        """Under `jit`, lays out each array of `tree`. With no axes, every device gets all of it."""
        if self.mesh is None:
            return tree
        return jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x, self.sharding(axes, x.shape)), tree
        )

    def place(self, tree: Any, *axes: str | None) -> Any:
        """The same outside `jit`, for arrays that all hosts have: each sends its devices' part."""

        def place(array: Any) -> Any:
            sharding = self.sharding(axes, array.shape)
            if isinstance(array, jax.ShapeDtypeStruct):
                return array.update(sharding=sharding)
            return jax.make_array_from_callback(
                array.shape, sharding, np.asarray(array).__getitem__
            )

        return jax.device_put(tree) if self.mesh is None else jax.tree.map(place, tree)

    @functools.cached_property
    def _factored(self) -> Mesh:
        """The mesh with `model` as an axis for each prime factor, so that a part of it can be used.

        Eight key heads on sixteen chips are then split eight ways, and six heads on four, two ways.
        """
        assert self.mesh is not None
        factors = _prime_factors(self.mesh.shape["model"])
        names = ("data", *(f"model{index}" for index in range(len(factors))))
        return Mesh(self.mesh.devices.reshape(-1, *factors), names)

    def _split_over(self, axis: str | None, pieces: int) -> tuple[str, ...]:
        assert self.mesh is not None
        wanted = RULES.get(axis or "")
        if wanted == "data":
            return ("data",) if pieces % self.row_groups == 0 else ()
        if wanted is None or self.replicated:
            return ()
        used = len(_prime_factors(ways(pieces, self.mesh.shape["model"])))
        return self._factored.axis_names[1 : 1 + used]


UNSPLIT = Partitioning()
