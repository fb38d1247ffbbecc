"""Matmul, attention and cache writes: each in plain XLA, and as a native bfloat16 CPU kernel."""

import jax

from specjax.kernels.build import load_library
from specjax.kernels.layouts import Int8, is_packed


def describe_kernel(model: object) -> str:
    """Which kernels a model runs on."""
    name = kernel_name(native=any(map(is_packed, jax.tree.leaves(model))))
    return f"{name}, int8 weights (lossy)" if is_quantized(model) else name


def is_quantized(model: object) -> bool:
    def is_int8(node: object) -> bool:
        return isinstance(node, Int8)

    return any(map(is_int8, jax.tree.leaves(model, is_leaf=is_int8)))


def kernel_name(native: bool) -> str:
    if not native:
        return "xla"
    library = load_library()
    return f"native ({library.instruction_set}, {library.threads} threads)"
