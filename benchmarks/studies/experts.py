"""The default predictor beside each of its experts, on the test set of Split-CIFAR100.

    python benchmarks/studies/experts.py FILE RUN...

Each RUN is the folder of a finished run of `ocar-max` or `er-max`, with its checkpoint. The
calibration error is the mean gap between confidence and accuracy over 15 bins of confidence.
"""

import os
import sys
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ocar_repro import OnlineLearner
from ocar_repro._data.cifar100 import load_cifar100
from ocar_repro._run.machine import computing, versions


def calibration_error(logits: Tensor, labels: Tensor) -> float:
    confidence, guesses = logits.softmax(1).max(1)
    gaps = confidence - (guesses == labels).float()
    return 100 * float((15 * confidence).long().bincount(gaps).abs().sum()) / len(labels)


@torch.no_grad()
def figures(run: Path, images: Tensor, labels: Tensor) -> dict[str, object]:
    trainer = OnlineLearner.load(run, device="cpu")._trainer
    predictor = trainer.learner._predictor
    columns = torch.tensor(trainer.learner.head_labels()).argsort()[labels]
    features = {kind: ridge.features(images) for kind, ridge in predictor.ridges.items()}
    network, ridge = predictor._expert_scores(images, features)
    both = predictor.mixer([network, ridge])
    row = {"method": trainer.config.method.name, "seed": trainer.config.seed}
    for name, scores in {"network": network, "ridge": ridge, "both": both}.items():
        row[name] = 100 * float((scores.argmax(1) == columns).float().mean())
    row["log_loss"] = float(F.cross_entropy(both, columns))
    row["calibration_error"] = calibration_error(both, columns)
    return row | {"commit": (versions()["commit"] or "")[:7]}


if __name__ == "__main__":
    out, *runs = map(Path, sys.argv[1:])
    data = load_cifar100(Path(os.environ["OCAR_DATA"]))
    with computing(threads=1):
        rows = [figures(run, data.test_inputs[:], data.test_labels) for run in runs]
    table = pd.DataFrame(rows)
    table.to_csv(out, mode="a", header=not out.exists(), index=False, float_format="%.4g")
