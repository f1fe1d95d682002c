"""Choose each method's learning rate on a small benchmark, from validation data alone.

The rate climbs a geometric ladder until both neighbours score lower. The score is AAA, or the
final validation accuracy for `iid` and `gdumb`. On the MNIST streams the search sees the first two
tasks, thinned to a quarter of their images (a twentieth for the costly contrastive methods).
The full streams are longer and favour caution, so there the lowest rate within a point of the best
is chosen.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.config import configure
from ocar_repro._methods.methods import IN_THE_PAPER
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.request import load_data
from ocar_repro._sweep.tuning import validation_score


@cache
def dataset(benchmark: str) -> Dataset:
    return load_data(configure(benchmark, "er"), None)


def score(benchmark: str, method: str, lr: float, seed: int) -> float:
    settings = {"lr": lr}
    stop = None
    schedule = "every"
    if benchmark != "digits":
        settings["validation"] = 0.95 if method in ("scr", "ocm", "onpro", "mose") else 0.75
        stop = 2
        schedule = "sparse"
    config = configure(benchmark, method, seed, schedule, settings)
    experiment = Experiment(config, dataset(benchmark), torch.device("cpu"), stop, tested=False)
    experiment.tasks = [
        replace(task, validation=task.validation[:500]) for task in experiment.tasks
    ]
    return validation_score(experiment, "acc" if method in ("iid", "gdumb") else "aaa")


def climb(benchmark: str, method: str) -> dict[float, float]:
    small = benchmark == "digits"
    adam = method in ("ocm", "onpro", "er-mkd", "mose")
    factor, start = (2, 0.004 if adam else 0.1) if small else (3, 0.001 if adam else 0.03)
    seeds = (100, 101, 102) if small and not adam else (100,)
    scores = dict[int, float]()
    best = 0
    chosen = 0

    def rate(rung: int) -> float:
        return float(f"{start * factor**rung:.2g}")

    while untried := {chosen - 1, best, best + 1} - scores.keys():
        for rung in sorted(untried):
            scores[rung] = round(fmean(score(benchmark, method, rate(rung), s) for s in seeds), 2)
        best = max(scores, key=scores.__getitem__)
        chosen = min(rung for rung in scores if scores[rung] >= scores[best] - (0 if small else 1))
    return {rate(rung): scores[rung] for rung in sorted(scores)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["digits", "mnist", "rotated-mnist"])
    parser.add_argument("out", type=Path, help="a CSV file; methods already in it are skipped")
    options = parser.parse_args()
    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    with computing(threads=1):
        for method in (*IN_THE_PAPER, "er-mkd", "mose"):
            if all(row["method"] != method for row in rows):
                scores = climb(options.benchmark, method)
                rows += [{"method": method, "lr": lr, "score": s} for lr, s in scores.items()]
                pd.DataFrame(rows).to_csv(options.out, index=False, lineterminator="\n")
                print(method, scores, flush=True)
