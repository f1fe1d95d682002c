"""Seeding the random draws of a network and of a user's method.

Dropout takes no generator, and PyTorch's global one belongs to all threads. So it is borrowed:
seeded for a block, and then put back. A thread that draws meanwhile gets numbers from our seed.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_is_seeding = ContextVar("is_seeding", default=True)
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=_renew_lock)


def generator_lock() -> AbstractContextManager[bool]:
    "Held while the global generators are borrowed, so that two learners do not mix their draws."
    return _lock


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards.

    Dropout and a user's method draw from them, and the user's own draws must not shift.
    """
    if not _is_seeding.get():
        yield
        return
    kind = device.type
    others = [] if kind == "cpu" else [device]
    with generator_lock(), torch.random.fork_rng(others, device_type=kind if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        if others:
            module = torch.get_device_module(device)
            with module.device(device) if kind != "mps" else nullcontext():  # it has only one
                module.manual_seed(seed)
        yield


@contextmanager
def unseeded() -> Iterator[None]:
    "A block that is known to draw nothing, in which `seeded` leaves the generators alone."
    token = _is_seeding.set(False)
    try:
        yield
    finally:
        _is_seeding.reset(token)


class _StopAtDraw(TorchDispatchMode):
    "Raises before an operation draws from a global generator. It sees only its own thread."

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            given = {argument.name: argument.default_value for argument in func._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | kwargs
            # Attention and recurrent layers have that tag even while their dropout is off.
            is_off = any(given.get(name) == 0 for name in ("dropout_p", "dropout", "training"))
            if given.get("generator") is None and not is_off:
                raise RuntimeError(f"{func} draws from the global generator")
        return func(*args, **kwargs)


def draws_nothing(function: Callable[[], object]) -> bool:
    "Whether `function` runs to its end without a global generator. Finding out draws nothing."
    with generator_lock(), suppress(Exception), _StopAtDraw():  # a mode sets flags for all threads
        function()
        return True
    return False
