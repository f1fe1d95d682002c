"""Stopping politely."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_is_interruptible = ContextVar("is_interruptible", default=False)


class _CutShort(BaseException):
    pass


@contextmanager
def interruptible() -> Iterator[None]:
    "Work that a deferred signal may cut short."
    token = _is_interruptible.set(True)
    try:
        yield
    finally:
        _is_interruptible.reset(token)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM, and on leaving raise KeyboardInterrupt or SystemExit for them.

    Where SIGUSR2 has a handler, which is how a Slurm job requeues itself, it is put off too.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT and received.count(number) > 1:
            raise KeyboardInterrupt
        if _is_interruptible.get():
            raise _CutShort
        if number == signal.SIGINT:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nocar: saving after this batch. Ctrl-C again stops at once.\n")

    requeue = getattr(signal, "SIGUSR2", 0)
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    numbers += [requeue] if requeue and callable(signal.getsignal(requeue)) else []
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if on_main_thread}
    try:
        with suppress(_CutShort):
            yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if requeue in received:
        signal.raise_signal(requeue)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
