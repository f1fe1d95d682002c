"""Which part of the Fisher matters: an equal search for five methods, and then three seeds of each.

    python benchmarks/studies/fisher_parts.py tune FOLDER [ROW...]
    python benchmarks/studies/fisher_parts.py run FOLDER [ROW...] [--seeds 0 1 2]

A search is a coordinate search from the method's defaults. Each trial multiplies or divides one
value of the best trial so far by its factor. Once all those neighbours are tried, the factors give
way to their square roots. Trials are scored by their validation AAA, on a seed of their own.
"""

import argparse
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ocar_repro import run
from ocar_repro._build.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.request import load_data
from ocar_repro._sweep.tuning import validation_score

Values = dict[str, float]
TRIALS = 6
TUNING_SEED = 100
TUNING_TASKS = 3
SHARED = {"passes": 1}
FACTORS = {"lr": 3, "damping": 10, "penalty_weight": 10}
# Each row's method, its fixed settings, and where its search starts.
ROWS: dict[str, tuple[str, dict[str, Any], Values]] = {
    "er": ("er", {}, {"lr": 0.06}),
    "er-ewc": ("er-ewc", {}, {"penalty_weight": 0.1, "lr": 0.06}),
    "er-foof": ("er-foof", {"refresh_every": 10}, {"lr": 0.1, "damping": 0.1}),
    "ocar-no-lambda": ("ocar", {"refresh_every": 10, "classes_per_task": 100}, {"lr": 7e-4}),
    "ocar": ("ocar", {"refresh_every": 10}, {"lr": 7e-4}),
}


def neighbours(values: Values) -> Iterator[Values]:
    "Ever closer ones, rounded to two digits."
    for halvings in count():
        for name, value in values.items():
            for sign in (1, -1):
                moved = value * FACTORS[name] ** (sign / 2**halvings)
                yield values | {name: float(f"{moved:.2g}")}


def trials_in(file: Path) -> list[tuple[Values, float]]:
    records: Any = pd.read_csv(file).to_dict("records") if file.exists() else []
    return [(values, values.pop("aaa")) for values in records]


def best(trials: list[tuple[Values, float]]) -> Values:
    return max(trials, key=lambda trial: trial[1])[0]


def is_tried(values: Values, trials: list[tuple[Values, float]]) -> bool:
    "Up to rounding."
    return any(all(abs(old[k] / v - 1) < 0.1 for k, v in values.items()) for old, _ in trials)


def tune(row: str, file: Path) -> None:
    method, fixed, start = ROWS[row]
    dataset = load_data(configure("cifar100", method), None)
    while len(trials := trials_in(file)) < TRIALS:
        proposals = neighbours(best(trials)) if trials else [start]
        values = next(values for values in proposals if not is_tried(values, trials))
        config = configure("cifar100", method, TUNING_SEED, "sparse", SHARED | fixed | values)
        trial = Experiment(config, dataset, torch.device("cpu"), TUNING_TASKS, tested=False)
        line = pd.DataFrame([values | {"aaa": round(validation_score(trial, "aaa"), 2)}])
        line.to_csv(file, mode="a", header=not trials, index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["tune", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for row in arguments.rows:
        folder = arguments.folder / row
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.stage == "tune":
            with computing(1):
                tune(row, folder / "search.csv")
            continue
        method, fixed, _ = ROWS[row]
        settings = SHARED | fixed | best(trials_in(folder / "search.csv"))
        for seed in arguments.seeds:
            options: dict[str, Any] = {"stop_after_task": 5, "no_probe": True, "threads": 1}
            run(method=method, seed=seed, set=settings, out=folder / f"seed{seed}", **options)
