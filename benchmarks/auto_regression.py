"""Validation R² of `OnlineLearner` on four small regression streams, for some learning rates.

    python benchmarks/auto_regression.py FILE

Each stream is sorted by its first feature, and a random quarter is held out. The memory is 200.
"""

import sys

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, metrics
from torch import nn

from ocar_repro import OnlineLearner
from ocar_repro._run.machine import computing

RATES = {"ocar-auto": (0.01, 0.1, 1), "er": (0.02, 0.1, 0.3)}


def problems(seed: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    random = np.random.default_rng(seed)
    angles, wide = random.uniform(-3, 3, (2000, 1)), random.normal(size=(1500, 10))
    patients, progress = datasets.load_diabetes(return_X_y=True)
    return {
        "friedman": datasets.make_friedman1(2000, noise=1, random_state=seed),
        "diabetes": (patients / patients.std(0), progress),
        "sine": (angles, np.sin(2 * angles[:, 0]) + random.normal(0, 0.05, 2000)),
        "linear": (wide, wide @ random.normal(size=10) + random.normal(0, 0.2, 1500)),
    }


def network(name: str, inputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Linear(inputs, 1) if name == "linear" else nn.Sequential(*hidden, nn.Linear(64, 1))


def score(name: str, x: np.ndarray, y: np.ndarray, method: str, lr: float, seed: int) -> float:
    torch.manual_seed(seed)
    held, rest = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) // 4])
    stream = rest[x[rest, 0].argsort()]
    learner = OnlineLearner(network(name, x.shape[1]), method, lr=lr, memory_size=200, seed=seed)
    try:
        learner.observe(x[stream], y[stream])
    except FloatingPointError:
        return np.nan
    return round(metrics.r2_score(y[held], learner.predict(x[held])), 4)


if __name__ == "__main__":
    with computing(threads=1):
        rows = [
            (name, seed, method, lr, score(name, x, y, method, lr, seed))
            for seed in (100, 101, 102)
            for name, (x, y) in problems(seed).items()
            for method, rates in RATES.items()
            for lr in rates
        ]
    table = pd.DataFrame(rows, columns=["stream", "seed", "method", "lr", "r2"])
    table.to_csv(sys.argv[1], index=False, lineterminator="\n")
