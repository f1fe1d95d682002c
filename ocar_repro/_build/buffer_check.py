"""A check that a learner's stored logits and parts are told of every change to its buffer."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ocar_repro._build.own_method import find_method
from ocar_repro._methods.base import Part
from ocar_repro._methods.replay import Replay

_USE_A_POLICY = "choose the slots with Replay(buffer_policy=…)"


class _BufferCopy(Part):
    "What a learner's parts know of its replay buffer, from what they are told of each batch."

    def __init__(self, learner: Replay) -> None:
        self.memory = learner.setup.memory
        self.is_needed = learner._stored_logits is not None or any(
            type(part).stored is not Part.stored for part in learner._parts()
        )
        self.by_slot = self._contents()

    def _contents(self) -> dict[int, Any]:
        return {slot: self.memory.images[slot].tolist() for slot in self.memory.filled().tolist()}

    def stored(self, images: Tensor, rows: Tensor, kept: Tensor, slots: Tensor) -> None:
        if not torch.isin(slots, self.memory.filled()).all():
            raise AssertionError(f"samples that are stored can never be replayed: {_USE_A_POLICY}")
        self.by_slot |= dict(zip(slots.tolist(), images[kept].tolist(), strict=True))

    def end(self, batches: int) -> None:
        if self.is_needed and not self._contents().items() <= self.by_slot.items():
            raise AssertionError(
                f"the buffer changes, and its stored logits or parts are not told: {_USE_A_POLICY}"
            )


def with_buffer_check(method: str | Callable[..., Any]) -> Callable[..., Any]:
    "`method`, but a batch that changes the buffer without telling the parts raises AssertionError."
    build = find_method(method).build

    @wraps(build)
    def checked(*arguments: Any, **hyperparameters: Any) -> Any:
        learner = build(*arguments, **hyperparameters)
        if isinstance(learner, Replay):
            learner._tracks["buffer copy"] = _BufferCopy(learner)
        return learner

    return checked
