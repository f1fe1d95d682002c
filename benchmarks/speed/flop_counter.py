"""What counting FLOPs costs: a batch's processor time with the counter, over that without it.

python benchmarks/speed/flop_counter.py FILE
"""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch

from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._files import save_json
from ocar_repro._flops import FlopCount
from ocar_repro._run import machine

CPU = torch.device("cpu")
STREAMS = {"cifar100": ((32, 32, 3), 30), "digits": ((8, 8, 1), 300)}  # a shape, and the rounds


def ratio(benchmark: str, method: str) -> float:
    "The median over pairs of batches, which take turns to go first."
    shape, rounds = STREAMS[benchmark]
    learner = build_learner(configure(benchmark, method), shape, 10, CPU)

    def seconds(counts: bool) -> float:
        batch = torch.randint(256, (10, *shape), dtype=torch.uint8), torch.arange(10)
        started = time.process_time()
        with FlopCount() if counts else nullcontext():
            learner.observe(*batch)
        return time.process_time() - started

    ratios = []
    for index in range(rounds):
        times = {counts: seconds(counts) for counts in (index % 2 == 0, index % 2 == 1)}
        ratios.append(times[True] / times[False])
    return median(ratios)


if __name__ == "__main__":
    with machine.computing(threads=1):
        timings = [
            {"benchmark": benchmark, "name": method, "ratio": ratio(benchmark, method)}
            for benchmark in STREAMS
            for method in ("er", "ocar")
        ]
        record = {"format": 1, "hardware": machine.hardware(CPU), "versions": machine.versions()}
    save_json(record | {"timings": timings}, Path(sys.argv[1]))
