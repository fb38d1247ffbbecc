"""Runs generated Python in a child process, under limits.

This contains accidents: endless loops, floods of output or memory, and where the system allows,
network use and stray processes. The child can still reach the user's files, so it is no defence
against hostile code.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

_NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
# A pass is a receipt written after the program's last line: exiting early with 0 is none.
_CHILD = """
import os, resource, sys
memory, output, seconds, receipt = sys.argv[1:]
del sys.argv[1:]
limits = {"FSIZE": output, "CPU": seconds, "CORE": 0}
if sys.platform != "darwin":  # macOS refuses this one.
    limits["AS"] = memory
for name, limit in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (int(limit), int(limit)))
with open("program.py", encoding="utf-8") as file:
    exec(compile(file.read(), "program.py", "exec"), {"__name__": "program"})
os.mkdir(receipt)
os._exit(0)
"""


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    memory_bytes: int = 2 << 30
    output_bytes: int = 1 << 20  # For what it prints, and for each file that it writes.


@functools.cache
def isolation() -> list[str]:
    """The command that gives a child no network and a process table of its own, if one works."""
    with contextlib.suppress(OSError):
        if subprocess.run([*_NAMESPACES, "true"], capture_output=True).returncode == 0:
            return _NAMESPACES
    logger.warning("This system allows no namespaces, so generated code can use the network")
    return []


def runs_to_its_end(program: str, limits: Limits) -> bool:
    """Whether the program finishes within the limits and raises nothing."""
    with tempfile.TemporaryDirectory(prefix="specjax-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "program.py").write_bytes(program.encode(errors="replace"))
        receipt = Path(scratch, secrets.token_hex(8))
        # The limit on processor time ends a loop even if this process is killed first.
        arguments = (limits.memory_bytes, limits.output_bytes, int(limits.seconds) + 1, receipt)
        with tempfile.TemporaryFile(dir=scratch) as output:
            child = subprocess.Popen(
                [*isolation(), sys.executable, "-I", "-B", "-c", _CHILD, *map(str, arguments)],
                cwd=scratch,
                env={
                    "PATH": os.environ.get("PATH", os.defpath),
                    "HOME": scratch,
                    "TMPDIR": scratch,
                    "OPENBLAS_NUM_THREADS": "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                return child.wait(limits.seconds) == 0 and receipt.exists()
            except subprocess.TimeoutExpired:
                return False
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
