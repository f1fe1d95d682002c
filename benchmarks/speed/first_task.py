"""Time every method on the first task of real CIFAR-100, as a multiple of ER.

The methods take turns, a batch at a time, in three windows of ten batches, one in the middle of
each third of the task. Between windows the batches are only stored, so the replay buffer has its
true contents. Ten batches span one refresh of LPR. Methods whose batches all cost the
same take fewer turns.

ER and OCAR are timed again with the kernels on their small steps too. Last, one pass of OCM and of
OnPro is timed as it would be on the second task.
"""

import argparse
import os
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from ocar_repro._build.config import configure
from ocar_repro._build.device import choose_device
from ocar_repro._data.cifar100 import load_cifar100
from ocar_repro._methods.methods import IN_THE_PAPER
from ocar_repro._run import bench, machine
from ocar_repro._run.experiment import Experiment

STARTS = (35, 114, 193)
WINDOW = 10
TURNS = {"agem": 1, "scr": 2, "ocm": 1, "onpro": 1, "rar": 3, "ocar-ace": 5, "ocar-derpp": 5}
TURNS |= {"er, all kernels": 5, "ocar, all kernels": 5}


def race(device: torch.device) -> list[dict[str, object]]:
    dataset = load_cifar100()
    experiments = {
        method: Experiment(configure("cifar100", method), dataset, device, stop=1)
        for method in IN_THE_PAPER
        if method not in ("iid", "gdumb")  # one is ER, and the other only stores
    }
    for method in ("er", "ocar"):
        config = configure("cifar100", method)
        experiments[f"{method}, all kernels"] = Experiment(config, dataset, device, stop=1)
    images, labels = experiments["er"].train
    batches = experiments["er"].tasks[0].batches
    learners = {method: experiment.learner for method, experiment in experiments.items()}
    setups = {method: learner.setup for method, learner in learners.items()}
    for learner in learners.values():
        learner.observe(images[batches[0]], labels[batches[0]])  # to warm up
    seconds = defaultdict(float)
    for position, rows in enumerate(batches[1 : STARTS[-1] + WINDOW], 1):
        for method, learner in learners.items():
            turns = TURNS.get(method, WINDOW)
            windows = [n for n, start in enumerate(STARTS) if 0 <= position - start < turns]
            learner.setup = setups[method] if windows else replace(setups[method], passes=0)
            os.environ["OCAR_KERNELS"] = "all" if "kernels" in method else "large"
            started = time.perf_counter()
            learner.observe(images[rows], labels[rows]).item()
            for window in windows:
                seconds[window, method] += (time.perf_counter() - started) / turns
    del os.environ["OCAR_KERNELS"]
    return [
        {"classes": 5, "round": window, "name": method.upper(), "seconds": value}
        for (window, method), value in seconds.items()
    ]


def later_pass(method: str, device: torch.device) -> dict[str, object]:
    knowledge = {"teacher_every" if method == "ocm" else "first_task_batches": 1}
    learner = bench.mid_stream(method, 10, device, passes=1, **knowledge)
    learner._batches = 1
    for _ in range(2):  # the first warms up
        batch = bench.noise(10, 10, device)
        started = time.perf_counter()
        learner.observe(*batch).item()
    seconds = time.perf_counter() - started
    return {"classes": 10, "round": 0, "name": f"{method.upper()}, one pass", "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    options = parser.parse_args()
    place = choose_device(options.device)
    with machine.computing(threads=1):
        timings = race(place) + [later_pass(method, place) for method in ("ocm", "onpro")]
        bench.save(timings, machine.hardware(place), options.out)
    print(bench.summarise(timings).round(2).to_string())
