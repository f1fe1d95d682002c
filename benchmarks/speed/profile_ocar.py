"""Split OCAR's time for a batch at 100 classes into its phases: profile_ocar.py OUT.json"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ocar_repro._curvature import blocks, gathering, kfac
from ocar_repro._run import bench, machine

CPU, ROUNDS = torch.device("cpu"), 3
PHASES = [
    (blocks.Block, "precondition", "Solving"),
    (kfac, "refreshed", "Averaging and factorising"),
    (gathering, "_input_sum", "Input factors"),
    (torch.autograd, "grad", "The probe's backward pass"),
]


def main(out: Path) -> None:
    spent: dict[str, float] = defaultdict(float)

    def clocked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent[name] += (time.perf_counter() - started) / bench.ROUND
            return result

        return wrapper

    for owner, attribute, name in PHASES:
        setattr(owner, attribute, clocked(getattr(owner, attribute), name))
    timings = []
    with machine.computing(1):
        learners = [
            clocked(bench.mid_stream(m, 100, CPU).observe, m.upper()) for m in ("er", "ocar")
        ]
        for index in range(-1, ROUNDS):  # one batch to warm up, then the rounds
            spent.clear()
            for _ in range(1 if index < 0 else bench.ROUND):
                for observe in learners:
                    observe(*bench.noise(10, 100, CPU))
            rows = [
                {"classes": 100, "round": index, "name": n, "seconds": s} for n, s in spent.items()
            ]
            timings += rows if index >= 0 else []
        bench.save(timings, machine.hardware(CPU), out)
    print(bench.summarise(timings).round(2).to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
