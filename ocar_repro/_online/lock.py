"""The lock that keeps other threads, and `save`, from meeting half a training step."""

import threading


class FairLock:
    """A fair lock: a thread that waits is served before the one that has just released it.

    With a plain lock, a long `observe` would take it again after each batch and starve `predict`.
    """

    def __init__(self) -> None:
        self._queue = threading.Lock()
        self._work = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FairLock, ()  # a copy of a learner has locks of its own

    def __enter__(self) -> None:
        with self._queue:
            self._work.acquire()

    def __exit__(self, *_: object) -> None:
        self._work.release()
