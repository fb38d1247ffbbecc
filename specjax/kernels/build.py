"""Builds the native CPU kernels on first use, for this processor and jaxlib, and loads them."""

import atexit
import ctypes
import dataclasses
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock
import jax
import jaxlib

from specjax.errors import InputError
from specjax.system import machine
from specjax.system.locations import as_path, write_atomically

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "native"
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC", "-w")
KERNELS = (
    "Project",
    "Normalise",
    "Rows",
    "Attend",
    "PackPanels",
    "AttendToPanels",
    "Store",
    "Move",
    "Forward",
    "InputGradient",
    "WeightGradient",
)


class KernelUnavailableError(RuntimeError):
    """The native library cannot be built or loaded on this machine. The message says why."""


@dataclasses.dataclass(frozen=True)
class Library:
    """The loaded native library.

    Attributes:
        handle: The shared object, for direct calls.
        instruction_set: The name of the vector instructions that it was built with.
        panel_width: The number of output channels in each panel of a packed weight.
        threads: The size of its thread pool.
    """

    handle: ctypes.CDLL
    instruction_set: str
    panel_width: int
    threads: int


def find_compiler() -> list[str]:
    """Returns the command in $CXX, or else the first common C++ compiler on the path.

    Raises:
        KernelUnavailableError: If there is no such compiler.
    """
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise KernelUnavailableError(
        f"the compiler in $CXX, {chosen[0]!r}, was not found"
        if chosen
        else "no C++ compiler was found (install g++ or clang++, or set $CXX)"
    )


def build() -> Path:
    """Returns the path of the library, compiling it first unless the cache has an intact copy.

    Raises:
        KernelUnavailableError: If there is no compiler, or it fails.
    """
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = [*FLAGS, native, *shlex.split(os.environ.get("SPECJAX_CXXFLAGS", ""))]
    recipe = hashlib.sha256(repr((flags, jaxlib.__version__)).encode())
    for source in sorted(SOURCES.iterdir()):
        recipe.update(source.read_bytes())
    library = machine.cache_dir() / "kernels" / f"{recipe.hexdigest()[:16]}.so"
    if _is_intact(library):
        return library

    command, built = [*find_compiler(), *flags], None
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):
            if not _is_intact(library):  # Another process may have built it while this one waited.
                built = _compile(command)
                write_atomically(as_path(library), built.read_bytes())
                write_atomically(as_path(library.with_suffix(".sha256")), _checksum(built))
        return library
    except (OSError, InputError) as error:
        logger.warning("The native kernels will not be kept (set SPECJAX_CACHE_DIR): %s", error)
        return built or _compile(command)


def _compile(command: list[str]) -> Path:
    """Compiles the library to a temporary file that is removed when the process exits."""
    logger.info("Building the native CPU kernels (once for this machine)")
    folder = tempfile.mkdtemp(prefix="specjax-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    inputs = ["-I", jax.ffi.include_dir(), str(SOURCES / "bindings.cc")]
    built = Path(folder, "kernels.so")
    result = subprocess.run([*command, *inputs, "-o", built], capture_output=True, text=True)
    if result.returncode != 0:
        reason = result.stderr.strip()[-500:] or f"exit status {result.returncode}"
        raise KernelUnavailableError(f"{command[0]} failed: {reason}")
    return built


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    """Verifies the library's checksum, because loading a truncated one kills the process."""
    try:
        return _checksum(library) == library.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _thread_count() -> int:
    text = os.environ.get("SPECJAX_THREADS") or str(machine.usable_cores())
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise InputError(f"SPECJAX_THREADS must be a whole number from 1 to 1024, not {text!r}")
    return int(text)


@functools.cache
def load_library() -> Library:
    """Builds the library if needed, starts its threads and registers its kernels with JAX.

    Returns:
        The library. Later calls return the same one.

    Raises:
        KernelUnavailableError: If it cannot be built or loaded.
        InputError: If $SPECJAX_THREADS is not a valid number of threads.
    """
    threads = _thread_count()
    try:
        handle = ctypes.CDLL(str(build()))
    except OSError as error:
        raise KernelUnavailableError(str(error)) from error
    handle.SpecjaxStart(threads)
    handle.SpecjaxInstructionSet.restype = ctypes.c_char_p
    pointer, size, flag = ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool
    handle.SpecjaxReadMemory.argtypes = [pointer, size, ctypes.c_int]
    handle.SpecjaxMultiplyAdd.argtypes, handle.SpecjaxMultiplyAdd.restype = [size], size
    handle.SpecjaxColumnWords.argtypes = [size, ctypes.c_int]
    handle.SpecjaxPack.argtypes = [pointer, flag, size, size, ctypes.c_int, *[pointer] * 3]
    for name in (f"Specjax{kernel}" for kernel in KERNELS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handle[name]), platform="cpu")
    instruction_set = handle.SpecjaxInstructionSet().decode()
    return Library(handle, instruction_set, handle.SpecjaxPanelWidth(), threads)
