"""Time a batch of `er-mkd` and of `mose` beside ER's, at the end of Split-CIFAR100.

python benchmarks/speed/later_methods.py FILE
"""

import sys
from pathlib import Path

import torch

from ocar_repro._run import bench, machine

if __name__ == "__main__":
    cpu = torch.device("cpu")
    with machine.computing(threads=1):
        learners = {name: bench.mid_stream(name, 100, cpu) for name in ("er", "er-mkd", "mose")}
        contenders = {name: bench.Contender(learner.observe) for name, learner in learners.items()}
        bench.save(bench.race(contenders, 100, 2, cpu), machine.hardware(cpu), Path(sys.argv[1]))
