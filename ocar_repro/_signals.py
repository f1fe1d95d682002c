"""Deferring Ctrl-C, SIGTERM and other signals to the end of a batch.

A signal in the middle of a step would leave half the weights updated. So signals are collected, and
delivered when the block ends. A second Ctrl-C is delivered at once. Python handles signals on the
main thread only, so on any other thread nothing is deferred.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType

_is_interruptible = ContextVar("is_interruptible", default=False)
# The signals that ask a program to stop or to save. Looking up all sixty would slow a small batch.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGBREAK".split()
_STOP_OR_SAVE: list[int] = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _CutShort(BaseException):
    "Unwinds `interruptible` work as far as `deferred_signals`."


@contextmanager
def _handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    "Send the signals `numbers` to `handler`, and then put their own handlers back."
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, own in previous.items():
            signal.signal(number, signal.SIG_DFL if own is None else own)


@contextmanager
def deferred_handlers(*, keyboard_interrupt: bool = True) -> Iterator[None]:
    """Defer the signal handlers that the program has set, and call them on leaving.

    This is for code that runs in a user's own loop, so it prints nothing, and a signal without a
    handler does what it always does. Without `keyboard_interrupt`, Python's own is not deferred.
    """
    handlers = {
        number: handler
        for number in _STOP_OR_SAVE
        if callable(handler := signal.getsignal(number))
        and (keyboard_interrupt or handler is not signal.default_int_handler)
    }
    if not handlers:
        yield
        return
    frames: dict[int, FrameType | None] = {}

    def collect(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in frames:
            del frames[number]  # a handler that raises is not called again
            handlers[number](number, frame)
        frames[number] = frame

    try:
        with _handling(handlers, collect):
            yield
    finally:
        if frames:
            with ExitStack() as calls:  # each is called, even if an earlier one raises
                for number, frame in reversed(frames.items()):
                    calls.callback(handlers[number], number, frame)


@contextmanager
def interruptible() -> Iterator[None]:
    "Mark work that changes no learner, such as reading data, which `deferred_signals` cuts short."
    token = _is_interruptible.set(True)
    try:
        yield
    finally:
        _is_interruptible.reset(token)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM, and on leaving raise KeyboardInterrupt or SystemExit for them.

    Yields the signals received so far, so that a run can finish its batch, save and stop. A second
    Ctrl-C leaves the last checkpoint as it was. Where SIGUSR2 has a handler, which is how a Slurm
    job requeues itself, it is deferred too.
    """
    received: list[int] = []

    def collect(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT and received.count(number) > 1:
            raise KeyboardInterrupt
        if _is_interruptible.get():
            raise _CutShort
        if number == signal.SIGINT:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nocar: saving after this batch. Ctrl-C again stops at once.\n")

    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    requeue = getattr(signal, "SIGUSR2", 0)  # Windows has none
    if requeue and callable(signal.getsignal(requeue)):
        numbers.append(requeue)
    with _handling(numbers, collect), suppress(_CutShort):
        yield received
    if requeue in received:
        signal.raise_signal(requeue)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
