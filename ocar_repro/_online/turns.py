"""Whole batches."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#| exports


class FairLock:
    def __init__(self) -> None:
        self._queue, self._work = threading.Lock(), threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FairLock, ()  # a copy of a learner has locks of its own

    def __enter__(self) -> None:
        with self._queue:
            self._work.acquire()

    def __exit__(self, *_: object) -> None:
        self._work.release()


@contextmanager
def ctrl_c_put_off() -> Iterator[None]:
    handler, presses = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: Any) -> None:
        presses.append(frame)
        if presses[1:]:
            handler(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if presses:
        handler(signal.SIGINT, presses[0])
