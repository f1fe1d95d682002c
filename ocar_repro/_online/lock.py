"""The lock that keeps other threads, `save` and copies from meeting half a training step."""

import threading

from ocar_repro._errors import UsageError


class FairLock:
    """A fair lock: a thread that waits is served before the one that has just released it.

    With a plain lock, a long `observe` would take it again after each batch and starve `predict`.
    """

    def __init__(self) -> None:
        self._queue = threading.Lock()
        self._work = threading.Lock()
        self._holder: int | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FairLock, ()  # a copy of a learner has locks of its own

    def is_ours(self) -> bool:
        "Whether this thread holds the lock."
        return self._holder == threading.get_ident()

    def __enter__(self) -> None:
        if self.is_ours():  # it would wait for itself
            raise UsageError(
                "the learner was called from inside one of its own calls, as by a hook or a loss: "
                "wait until that call has returned"
            )
        with self._queue:
            self._work.acquire()
            self._holder = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        self._holder = None
        self._work.release()
