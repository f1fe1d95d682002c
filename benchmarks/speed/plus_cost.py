"""Time a CIFAR-100 task of `ocar-plus` and `ocar-max` against ER and OCAR, with a full memory.

The methods take turns, a batch at a time, for three rounds of twenty batches. Classes appear at
the start of round 0, so it holds the extra fits and renewals of a task's start. The later rounds
stand for the rest of the task.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import torch

from ocar_repro._build.device import choose_device
from ocar_repro._run import bench, machine

METHODS, ROUNDS, BATCHES = ("er", "ocar", "ocar-plus", "ocar-max"), 3, 20


def race(device: torch.device) -> list[dict[str, object]]:
    learners = {method: bench.mid_stream(method, 95, device) for method in METHODS}
    seconds = dict.fromkeys(product(range(ROUNDS), learners), 0.0)
    for batch in range(-1, ROUNDS * BATCHES):  # the first warms up
        images, labels = bench.noise(10, 95, device)
        labels = labels if batch < 0 else 95 + torch.arange(10) % 5
        for method, learner in learners.items():
            started = time.perf_counter()
            learner.observe(images, labels).item()
            if batch >= 0:
                seconds[batch // BATCHES, method] += (time.perf_counter() - started) / BATCHES
    return [{"round": n, "name": name, "seconds": value} for (n, name), value in seconds.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    options = parser.parse_args()
    place = choose_device(options.device)
    with machine.computing(threads=1):
        bench.save(race(place), machine.hardware(place), options.out)
