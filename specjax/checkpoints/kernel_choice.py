"""Chooses a backend from the `kernel` option and the devices at hand."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.errors import InputError
from specjax.kernels import build
from specjax.kernels.backend import CPU_XLA, Backend
from specjax.models.gemma import GemmaConfig
from specjax.models.heads import HeadsConfig

logger = logging.getLogger(__name__)

NATIVE = Backend("native")
# For each fused GPU kernel: the head sizes and the compute capabilities that it supports.
_FUSED_ON_GPUS = {
    "cudnn": (range(8, 129, 8), range(8, 100), "from Ampere on"),
    "pallas": (range(64, 129, 64), range(9, 10), "of the Hopper generation"),
}


def default_backend(mesh: Mesh | None) -> Backend:
    """Returns the plain XLA backend for the mesh's devices, or else for JAX's default device."""
    return _plain_xla(_device(mesh))


def wanted_backend(kernel: str, dtype: str, mesh: Mesh | None, configs: Sequence = ()) -> Backend:
    """Chooses a backend. It builds no kernel, so that a bad choice is refused at once.

    Args:
        kernel: The value of that option.
        dtype: The type of the weights.
        mesh: The devices to run on, or None for JAX's default device.
        configs: The configs of the models that will run, whose head sizes the kernel must support.

    Returns:
        The backend, to be passed to `available`.

    Raises:
        InputError: If the kernel does not suit the type, the devices or the models.
    """
    return backend_for(_device(mesh), kernel, dtype, configs, on_mesh=mesh is not None)


def backend_for(device: Any, kernel: str, dtype: str, configs: Sequence, on_mesh: bool) -> Backend:
    """Like `wanted_backend`, for a device that may be only a description, as in planning."""
    default = _plain_xla(device)
    if kernel in ("auto", "native") and dtype == "bfloat16" and default.on_cpu and not on_mesh:
        return NATIVE
    if kernel == "native":
        raise InputError(
            "the native kernel is for bfloat16 on a CPU, with no mesh; use kernel 'auto' or 'xla'"
        )
    models = [one.target if isinstance(one, HeadsConfig) else one for one in configs]
    has_caps = any(isinstance(one, GemmaConfig) and one.score_cap for one in models)
    if has_caps and kernel in ("cudnn", "pallas"):
        raise InputError(
            f"{kernel} attention has no soft cap, which Gemma 2 needs; use kernel 'auto' or 'xla'"
        )
    if kernel == "cudnn" or (kernel == "pallas" and default.platform == "gpu"):
        _require_fit(kernel, dtype, device, models)
    if kernel == "auto":
        return default
    # On a CPU, a kernel that is asked for by name runs the programs of its accelerator.
    emulated = "tpu" if kernel == "pallas" else "gpu"
    chosen: Any = {"name": kernel, "platform": emulated if default.on_cpu else default.platform}
    return dataclasses.replace(default, **chosen)


def available(backend: Backend, kernel: str) -> Backend:
    """Builds the native kernel if needed. If that fails, `kernel` "auto" falls back to XLA."""
    try:
        if backend.is_native:
            build.load_library()
    except build.KernelUnavailableError as error:
        if kernel == "native":
            raise InputError(f"the native kernel is unavailable: {error}") from error
        logger.warning("Using plain XLA, which is slower than the native kernel: %s", error)
        return CPU_XLA
    return backend


def choose_backend(kernel: str, dtype: str, mesh: Mesh | None) -> Backend:
    """Chooses a backend and builds its kernel."""
    return available(wanted_backend(kernel, dtype, mesh), kernel)


def _plain_xla(device: Any) -> Backend:
    return Backend("xla", device.platform, on_cpu=device.platform == "cpu")


def _device(mesh: Mesh | None) -> Any:
    return jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]


def _require_fit(kernel: str, dtype: str, device: Any, configs: Sequence) -> None:
    sizes, generations, described = _FUSED_ON_GPUS[kernel]
    if not (
        dtype == "bfloat16"
        and device.platform == "gpu"
        and int(float(device.compute_capability)) in generations
    ):
        raise InputError(
            f"{kernel} attention needs bfloat16 and an NVIDIA card {described}, and this "
            f"is {dtype} on {device.device_kind}; use kernel 'auto' or 'xla'"
        )
    for config in configs:
        if config.head_size not in sizes:
            raise InputError(
                f"{kernel} attention takes heads whose size is a multiple of {sizes.step}, up to "
                f"{sizes[-1]}, and not {config.head_size}; use kernel 'auto' or 'xla'"
            )
