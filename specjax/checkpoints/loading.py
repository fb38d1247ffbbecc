"""From opened checkpoints to models with weights."""

from collections.abc import Sequence

import jax.numpy as jnp

from specjax import cluster, machine
from specjax.checkpoints.checkpoint import Checkpoint, open_checkpoint
from specjax.checkpoints.fill import bytes_per_device, fill, runs_natively, suits_native
from specjax.errors import InputError
from specjax.locations import Location
from specjax.models import Config, T5Config, Transformer
from specjax.models.partitioning import UNSPLIT, Partitioning

DTYPES = ("bfloat16", "float32")


def check_dtype(dtype: str, checkpoints: Sequence[Checkpoint]) -> None:
    if dtype == "float16" and any(isinstance(c.config, T5Config) for c in checkpoints):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if dtype not in DTYPES:
        raise InputError(f"dtype must be {' or '.join(DTYPES)}, not {dtype!r}")


def check_quantize(value: str, name: str = "quantize", also: Sequence[str] = ()) -> None:
    if value not in (choices := (*also, "none", "int8")):
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def declare_model(config: Config, dtype: str, partitioning: Partitioning = UNSPLIT) -> Transformer:
    """A model with shapes and shardings but no values, to fill or to compile for."""
    model = config.build(jnp.dtype(dtype))
    model.partition(partitioning)
    return model


def load_models(
    checkpoints: Sequence[Checkpoint],
    dtype: str = "bfloat16",
    kernel: str = "auto",
    partitionings: Sequence[Partitioning] | None = None,
    quantize: Sequence[str] | None = None,
) -> list[Transformer]:
    """Checks all the checkpoints, and that together they fit in memory, before it reads any.

    `quantize` has for each "none", "int8", or "auto", which is int8 with the native kernel.
    """
    check_dtype(dtype, checkpoints)
    cluster.keep_libtpu_offline()
    layouts = partitionings or [UNSPLIT] * len(checkpoints)
    mesh = layouts[0].mesh
    models = [declare_model(c.config, dtype, p) for c, p in zip(checkpoints, layouts, strict=True)]

    def in_int8(native: bool) -> list[bool]:
        return [q == "int8" or (q == "auto" and native) for q in quantize or ["none"] * len(models)]

    # The kernel is not built yet, so that a refusal comes at once.
    expected = in_int8(kernel != "xla" and suits_native(dtype, on_mesh=mesh is not None))
    sizes = zip(map(bytes_per_device, models), expected, strict=True)
    needed = sum(size // jnp.dtype(dtype).itemsize if int8 else size for size, int8 in sizes)
    free = machine.free_memory(mesh)
    if 1.05 * needed > free:  # Leave something for caches and compiling.
        raise InputError(
            f"the weights of {' and '.join(c.name for c in checkpoints)} take "
            f"{needed / 1e9:.1f} GB{'' if mesh is None else ' on each device'}, too much for the "
            f"{free / 1e9:.1f} GB of memory that is free; use a smaller model, or a mesh that "
            "splits it over more memory"
        )
    opened = [checkpoint.open_weights() for checkpoint in checkpoints]
    native = runs_natively(kernel, dtype, on_mesh=mesh is not None)
    for index, (config, read) in enumerate(opened):
        if config != models[index].config:
            models[index] = declare_model(config, dtype, layouts[index])
        fill(models[index], read, native, in_int8(native)[index])
        if kernel == "cudnn":
            models[index].fuse_attention()
    return models


def load_model(
    name: Location | Checkpoint,
    dtype: str = "bfloat16",
    kernel: str = "auto",
    partitioning: Partitioning = UNSPLIT,
    quantize: str = "none",
) -> Transformer:
    """A model for the pure layer. `kernel` is one of `fill.KERNELS`; int8 is lossy."""
    check_quantize(quantize)
    return load_models([open_checkpoint(name)], dtype, kernel, [partitioning], [quantize])[0]
