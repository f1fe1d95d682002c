"""MIR without the rule that candidates must lack the previous batch's classes.

ocar run --method benchmarks/studies/mir_all_classes.py:mir_all_classes \\
  --stop-after-task 1 --out DIR
"""

from torch import Tensor

from ocar_repro import Replay, Setup
from ocar_repro._methods.baselines.mir import InterferedReplay


class AllClasses(InterferedReplay):
    def store_batch(self, images: Tensor, labels: Tensor) -> None:
        super().store_batch(images, labels)
        self.previous = labels[:0]


def mir_all_classes(setup: Setup, *, lr: float = 0.014001, candidates: int = 128) -> Replay:
    return AllClasses(setup, lr, candidates)
