"""Matmul, attention and cache writes: in plain XLA, as native CPU kernels, and fused."""

import jax

from specjax.kernels.backend import CPU_XLA, Backend
from specjax.kernels.build import load_library
from specjax.kernels.layouts import Int8


def describe_kernel(model: object) -> str:
    """Which kernels a model runs on."""
    name = kernel_name(getattr(model, "backend", CPU_XLA))
    return f"{name}, int8 weights (lossy)" if is_quantized(model) else name


def is_quantized(model: object) -> bool:
    def is_int8(node: object) -> bool:
        return isinstance(node, Int8)

    return any(map(is_int8, jax.tree.leaves(model, is_leaf=is_int8)))


def kernel_name(backend: Backend) -> str:
    if backend.is_native:
        library = load_library()
        return f"native ({library.instruction_set}, {library.threads} threads)"
    if backend.on_cpu and backend.straight_line:
        return f"{backend.name} (a {backend.platform.upper()}'s programs, on a CPU)"
    return backend.name
