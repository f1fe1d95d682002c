"""The time of the last task of Split-CIFAR100, and the bytes kept, for ours and later methods.

The methods take turns, a batch at a time, for three rounds of twenty batches. Classes appear at
the start of round 0, so it holds the extra refreshes of a task's start. The later rounds
stand for the rest of the task.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

import torch

from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._build.device import choose_device
from ocar_repro._run import bench, machine
from ocar_repro._run.sizes import kept_bytes

METHODS = "er", "ocar", "ocar-plus", "ocar-max", "er-mkd", "mose"
ROUNDS, BATCHES, TASK_BATCHES = 3, 20, 238


def race(device: torch.device) -> list[dict[str, object]]:
    learners = {method: bench.mid_stream(method, 95, device) for method in METHODS}
    ridge = build_learner(configure("cifar100", "patch-ridge"), (32, 32, 3), 100, device)
    ridge.declare_labels(list(range(95)))
    ridge.observe(*bench.noise(300, 95, device))  # its warm-up
    learners["patch-ridge"] = ridge
    seconds = {method: [0.0] * ROUNDS for method in learners}
    for batch in range(-1, ROUNDS * BATCHES):  # the first warms up
        images, labels = bench.noise(10, 95, device)
        labels = labels if batch < 0 else 95 + torch.arange(10) % 5
        for method, learner in learners.items():
            started = time.perf_counter()
            learner.observe(images, labels).item()
            if batch >= 0:
                seconds[method][batch // BATCHES] += (time.perf_counter() - started) / BATCHES
    return [
        {
            "name": method,
            "batch_seconds_by_round": rounds,
            "task_seconds": BATCHES * rounds[0] + (TASK_BATCHES - BATCHES) * fmean(rounds[1:]),
            "kept_mb": kept_bytes(learners[method]) / 1e6,
        }
        for method, rounds in seconds.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    options = parser.parse_args()
    place = choose_device(options.device)
    with machine.computing(threads=1):
        bench.save(race(place), machine.hardware(place), options.out)
