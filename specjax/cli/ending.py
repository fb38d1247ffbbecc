"""Ends a command that cannot finish with one message and an exit status, and no traceback."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from specjax.cli.terminal import printable
from specjax.errors import InputError

GRACE_SECONDS = 1.0  # How long a command has to unwind after a signal.
_LIKE_CTRL_C = (signal.SIGTERM, signal.SIGHUP)
_pending: list[Callable[[], None]] = []


@contextlib.contextmanager
def ending_plainly() -> Iterator[None]:
    """Wraps a command's `main`, on the main thread.

    The exit status is 2 for bad input, 128 plus the signal's number for Ctrl-C, SIGTERM or SIGHUP,
    and 1 for a closed pipe, a full disk or exhausted memory. Any other exception is a bug, and
    keeps its traceback.
    """
    # Orbax raises a failed write once, and then each of its threads and pending writes repeats it.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_not_a_failed_write)
    sys.unraisablehook = _report_unraisable
    try:
        with _exiting_on_signals():
            yield
            sys.stdout.flush()
    except InputError as error:
        _fail(error, 2)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would flush again as it exits, and print that error too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(error, 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        _fail(f"out of memory ({cause}); lower the batch size, or use a smaller model", 1)


@contextlib.contextmanager
def if_cut_short(callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` once if a signal or an `InputError` ends the block.

    If the signal finds the main thread in a long native call, another thread calls it.
    """
    _pending.append(callback)
    try:
        yield
    except (KeyboardInterrupt, InputError):
        _call_pending()
        raise
    finally:
        _pending.clear()


@contextlib.contextmanager
def leaving_signals() -> Iterator[None]:
    """Leaves Ctrl-C and SIGTERM to a block that has handlers of its own, and may take its time."""
    wakeup = signal.set_wakeup_fd(-1)
    # uvicorn raises the signal again once it has dealt with it.
    before = {one: signal.signal(one, lambda *_: None) for one in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)
        signal.set_wakeup_fd(wakeup)


def _call_pending() -> None:
    with contextlib.suppress(IndexError):  # If two threads come here, only one gets the callback.
        _pending.pop()()


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    return "Error writing" not in record.getMessage()


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _fail(message: object, status: int) -> NoReturn:
    print(f"Error: {printable(str(message))}", file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Ends the process from a second thread, once the command has unwound or its grace is over.

    Python raises KeyboardInterrupt only between native calls, and a compilation can take minutes.
    An abrupt exit is safe, since whatever a command stores also survives a kill.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    unwound = threading.Event()
    # A signal that is ignored, as SIGHUP is under nohup, stays so.
    taken = [one for one in _LIKE_CTRL_C if signal.getsignal(one) == signal.SIG_DFL]

    def watch() -> None:
        with open(reader, "rb", buffering=0) as signals:
            numbers = map(ord, iter(lambda: signals.read(1), b""))
            if not (number := next((n for n in numbers if n in (signal.SIGINT, *taken)), 0)):
                return
            if not unwound.wait(GRACE_SECONDS):  # The callback may block, on a full pipe.
                (caller := threading.Thread(target=_call_pending)).start()
                caller.join(GRACE_SECONDS / 2)
            with contextlib.suppress(OSError):  # A progress bar may have hidden the cursor.
                os.write(2, b"\x1b[?25h" * os.isatty(2) + b"\nInterrupted\n")
            os._exit(128 + number)  # An orderly exit would wait for XLA.

    previous = signal.set_wakeup_fd(writer)  # Each signal's number is written there at once.
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    for one in taken:
        signal.signal(one, signal.default_int_handler)
    try:
        yield
    finally:
        for one in taken:
            signal.signal(one, signal.SIG_DFL)
        signal.set_wakeup_fd(previous)
        os.close(writer)
        unwound.set()
        watcher.join()
