"""Cutting what `observe` is given into the batches that a method learns from.

A large batch is learnt in pieces of at most `batch_size`, since the methods' constants assume about
as many new samples as replayed ones. A single sample may wait in a queue for the next ones.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]  # inputs, and class indices or regression targets


def smallest_batch(model: nn.Module) -> int:
    "The fewest samples that `model` can train on: BatchNorm needs two."
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return 2 if any(norm.training for norm in norms) else 1


@dataclass
class SampleQueue:
    "The samples that wait until there are enough for a step."

    waiting: Batch | None = None
    steps_since_new_class: int = 0

    def add(self, batch: Batch, batch_size: int, smallest: int, gathers: bool) -> list[Batch]:
        """Add `batch`, and take out the batches to learn from now, none below `smallest` samples.

        If the method `gathers`, single samples are collected into batches, which is far faster.
        These start small after each new class, so that it is predicted soon, and then grow.
        """
        inputs, targets = batch
        min_batch = smallest
        if gathers and len(inputs) == 1:
            batch_size *= 2  # a step on a small network costs as much for ten samples as for twenty
            min_batch = max(smallest, min(batch_size, 1 + self.steps_since_new_class // 3))
        if self.waiting:
            inputs = torch.cat([self.waiting[0], inputs])
            targets = torch.cat([self.waiting[1], targets])
        if len(inputs) < min_batch:
            self.waiting = inputs.clone(), targets  # the user may fill the same array again
            return []
        self.waiting = None
        count = min(math.ceil(len(inputs) / batch_size), len(inputs) // smallest)
        return list(zip(inputs.tensor_split(count), targets.tensor_split(count), strict=True))
