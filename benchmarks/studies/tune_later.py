"""Score settings of a method on Split-CIFAR100, from validation data alone.

As in the paper, a trial trains on the first four tasks, and its score is the validation accuracy
at their end. The seed is 100, which no reported run has. Each trial adds a row to the file.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

from ocar_repro._build.config import configure
from ocar_repro._build.settings import pairs
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.request import load_data
from ocar_repro._sweep.tuning import as_words, validation_score

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a CSV file")
    parser.add_argument("method")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    config = configure("cifar100", options.method, 100, "tasks", dict(pairs(options.settings)))
    with computing(threads=1):
        trial = Experiment(config, load_data(config, None), torch.device("cpu"), 4, tested=False)
        score = round(validation_score(trial, "acc"), 2)
    row = {"method": options.method, "settings": as_words(config.hyperparameters), "score": score}
    header = not options.out.exists()
    pd.DataFrame([row]).to_csv(options.out, mode="a", header=header, index=False)
