"""Facts about this machine: its processor, memory and cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import resource
import sys
from pathlib import Path

import jax
import psutil


def _read(path: str) -> str:
    """Returns a system file's text, which is empty if this system has no such file."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@functools.cache
def _processor() -> dict[str, str]:
    first_core = _read("/proc/cpuinfo").split("\n\n")[0]
    fields = (line.partition(":") for line in first_core.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def cache_dir() -> Path:
    """Returns the folder for built kernels, compiled programs and other cached results.

    It is under $SPECJAX_CACHE_DIR, or else the user's cache folder. Each model of processor gets
    its own, because the files hold machine code and several machines may share a home folder.
    """
    if not (root := os.environ.get("SPECJAX_CACHE_DIR")):
        import platformdirs  # The accelerator benchmark runs from a clone, where it may be missing.

        root = platformdirs.user_cache_dir("specjax")
    features = [_processor().get(name) for name in ("model name", "model", "flags", "Features")]
    digest = hashlib.sha256(repr(features).encode()).hexdigest()[:12]
    return Path(os.path.expanduser(root)) / f"{platform.machine()}-{digest}"


def usable_cores() -> int:
    """Counts the physical cores, up to this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit():
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def _device_memory() -> dict[str, int]:
    """Returns an accelerator's memory counters. A CPU has none."""
    return {} if jax.default_backend() == "cpu" else jax.local_devices()[0].memory_stats() or {}


def host_memory() -> int:
    """Returns the host's total memory in bytes, or its container's limit if that is lower."""
    paths = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    caps = (_read(path).strip() for path in paths)
    return min([psutil.virtual_memory().total, *(int(cap) for cap in caps if cap.isdigit())])


def free_memory(mesh: jax.sharding.Mesh | None = None) -> int:
    """Returns the bytes that new arrays can take on each device.

    Args:
        mesh: On CPU, its local devices divide the host's free memory between them.
    """
    if counters := _device_memory():
        return counters["bytes_limit"] - counters["bytes_in_use"]
    used = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available, host_memory() - used.rss]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space - used.vms)
    return max(0, min(limits)) // (1 if mesh is None else len(mesh.local_devices))


def advice_on_memory_cap() -> str:
    """Returns the end of a refusal for lack of memory, if JAX may use only a part of the GPU."""
    if jax.default_backend() != "gpu":
        return ""
    names = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX takes only one.
    name = next(filter(os.environ.get, names), names[-1])
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    grows = preallocates and jax.version.__version_info__ >= (0, 12, 1)
    share = float(os.environ.get(name) or (1 if grows else 0.75))
    if share >= 0.95:
        return ""
    return f". JAX may use only {share:.0%} of the card; {name}=0.95 gives it more"


def peak_memory() -> int:
    """Returns the peak bytes in use so far, by the accelerator or, on CPU, by this process."""
    if counters := _device_memory():
        return counters["peak_bytes_in_use"]
    # On Linux, getrusage starts from the size of the process that launched this one.
    for line in _read("/proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def describe_hardware() -> str:
    """Names the accelerators and their number, or else the processor and its usable cores."""
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}"
    return f"{_processor().get('model name', platform.machine())}, {usable_cores()} cores"


def keep_freed_memory() -> None:
    """Has glibc keep up to 256 MB of freed memory, and reuse it for blocks of up to 32 MB.

    An audio encoder allocates some 150 MB for every window. With fresh pages each time, faults took
    a fifth of a transcription's time. It holds for the whole process, unless the user has set it.
    """
    is_set = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)
