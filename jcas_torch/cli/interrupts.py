"""SIGINT (Ctrl-C) handling. It is installed before the slow imports, so it uses only the standard library."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPT_MESSAGE = "Interrupted."
INTERRUPT_EXIT_CODE = 130


@contextmanager
def handle_interrupt() -> Iterator[None]:
    """On Ctrl-C, let the enclosed block unwind, then exit with `INTERRUPT_EXIT_CODE`."""
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        if not _is_caused_by_interrupt(error):
            raise
        print(INTERRUPT_MESSAGE, file=sys.stderr)
        sys.exit(INTERRUPT_EXIT_CODE)


@contextmanager
def guard_imports() -> Iterator[None]:
    """Exit immediately on Ctrl-C: a loading extension module may suppress the exception, or abort."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    # A shell starts background jobs with SIGINT ignored, which must be preserved.
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _exit_process)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_process(*_: object) -> None:
    print(INTERRUPT_MESSAGE, file=sys.stderr, flush=True)
    os._exit(INTERRUPT_EXIT_CODE)


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether the `__context__` chain of `error` contains a `KeyboardInterrupt`.

    A lazily imported library may wrap the interrupt in its own exception type.
    """
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
