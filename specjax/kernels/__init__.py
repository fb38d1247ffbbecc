"""Matmul, attention and cache writes: each in plain XLA, and as a native bfloat16 CPU kernel."""

import jax

from specjax.kernels.build import load_library
from specjax.kernels.matmul import is_packed


def describe_kernel(model: object) -> str:
    """Which kernels a model runs on."""
    return kernel_name(native=any(map(is_packed, jax.tree.leaves(model))))


def kernel_name(native: bool) -> str:
    if not native:
        return "xla"
    library = load_library()
    return f"native ({library.instruction_set}, {library.threads} threads)"
