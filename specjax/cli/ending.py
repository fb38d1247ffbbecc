"""How a command ends when it cannot finish: with one message or none, and never a traceback."""

import contextlib
import functools
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from specjax.errors import InputError
from specjax.escapes import printable

GRACE_SECONDS = 1.0
_last_words: list[Callable[[], None]] = []


@contextlib.contextmanager
def ending_plainly() -> Iterator[None]:
    _drop_echoes_of_failed_writes()
    try:
        with _leaving_on_ctrl_c():
            yield
            sys.stdout.flush()
    except InputError as error:
        _fail(str(error), 2)
    except OSError as error:
        _drop_unwritten_output()
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        _fail(f"out of memory ({cause}); lower the batch size, or use a smaller model", 1)


@contextlib.contextmanager
def if_cut_short(say: Callable[[], None]) -> Iterator[None]:
    """Calls `say` once on Ctrl-C or a refusal; from another thread, if this one is compiling."""
    _last_words.append(say)
    try:
        yield
    except (KeyboardInterrupt, InputError):
        _say_last_words()
        raise
    finally:
        _last_words.clear()


def _say_last_words() -> None:
    with contextlib.suppress(IndexError):  # Of two threads, one gets it.
        _last_words.pop()()


@functools.cache
def _drop_echoes_of_failed_writes() -> None:
    """Orbax raises such a failure, and then each of its threads and pending writes reports it."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda note: "Error writing" not in note.getMessage())
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook


def _fail(message: str, status: int) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def _drop_unwritten_output() -> None:
    """Or Python would try it again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _leaving_on_ctrl_c() -> Iterator[None]:
    """Python hears of a signal only between native calls, and compiling can take minutes.

    So a thread ends the process, once the command has unwound or its grace is over. That is safe,
    since whatever a command stores also survives a kill.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    listener, signals = socket.socketpair()
    signals.setblocking(False)
    unwound = threading.Event()

    def watch() -> None:
        while number := listener.recv(1):
            if number[0] == signal.SIGINT:
                if not unwound.wait(GRACE_SECONDS):
                    speaker = threading.Thread(target=_say_last_words)  # A full pipe blocks it.
                    speaker.start()
                    speaker.join(GRACE_SECONDS / 2)
                show_cursor = b"\x1b[?25h" * os.isatty(2)  # A progress bar hides it.
                with contextlib.suppress(OSError):
                    os.write(2, show_cursor + b"\nInterrupted\n")
                os._exit(128 + signal.SIGINT)  # An orderly exit would wait for XLA.

    watcher = threading.Thread(target=watch, daemon=True)
    earlier = signal.set_wakeup_fd(signals.fileno(), warn_on_full_buffer=False)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        signals.close()
        unwound.set()
        watcher.join()
        listener.close()
