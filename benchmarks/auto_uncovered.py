"""Validation accuracy of `ocar-auto` on networks with layers that K-FAC does not cover.

    python benchmarks/auto_uncovered.py FILE

The digits are read as sequences of rows, or of tokens. The value is the factor on those layers'
gradients for `ocar-auto`, and the learning rate for ER.
"""

import sys
from statistics import fmean

import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ocar_repro._data.tensors import load_samples
from ocar_repro._run.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing

VALUES = {"ocar-auto": (1, 1 / 0.003), "er": (0.3, 1, 3)}


class Recurrent(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def bag_of_tokens(classes: int) -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(256, 32), nn.Linear(32, classes))


def score(name: str, method: str, value: float, seed: int) -> float:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    tokens = 4 * torch.arange(64) + (x // 5).long()  # a pixel's place and shade
    inputs, network = (
        (x.view(-1, 8, 8) / 16, Recurrent) if name == "lstm" else (tokens, bag_of_tokens)
    )
    settings = {"memory_size": 100, "validation": 0.2} | ({"lr": value} if method == "er" else {})
    config, data = configure("tensors", method, seed, "tasks", settings), load_samples((inputs, y))
    experiment = Experiment(config, data, torch.device("cpu"), network=network, tested=False)
    if method == "ocar-auto":
        experiment.learner.preconditioner.uncovered_gain = value
    try:
        while not experiment.is_finished:
            experiment.advance()
    except FloatingPointError:
        return 0
    return round(fmean(experiment.curve()["accuracy"].tail(5)), 2)


if __name__ == "__main__":
    with computing(threads=1):
        rows = [
            (name, seed, method, value, score(name, method, value, seed))
            for name in ("lstm", "embedding")
            for method, values in VALUES.items()
            for value in values
            for seed in (100, 101, 102)
        ]
    table = pd.DataFrame(rows, columns=["network", "seed", "method", "value", "acc"])
    table.to_csv(sys.argv[1], index=False, lineterminator="\n")
