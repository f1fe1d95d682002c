"""Score each way of predicting on the validation features that `plus_trainings.py` kept."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ocar_repro._learners.kernel_head import KernelHead

Snapshot = dict[str, Any]


def queries(weights: dict[str, Tensor], mirror: bool) -> Tensor:
    return (weights["plain"] + weights["mirrored"]) / 2 if mirror else weights["plain"]


def head(kept: Snapshot, of: str = "slow", mirror: bool = False) -> Tensor:
    weights = kept[of]
    logits = F.linear(queries(weights, mirror), weights["weight"], weights["bias"])
    return logits[:, : kept["classes"]]


def adjusted(kept: Snapshot, of: str) -> Tensor:
    return head(kept, of) - (kept["prior"][: kept["classes"]] + 1e-3).log()


def discriminant(kept: Snapshot, shrinkage: float, mirror: bool = False) -> Tensor:
    "Linear discriminant analysis. At a `shrinkage` of 1 it picks the nearest class mean."
    stored, labels = F.normalize(kept["slow"]["stored"]), kept["stored_labels"]
    members = F.one_hot(labels, kept["classes"]).float()
    means = members.T @ stored / members.sum(0)[:, None]
    covariance = (stored - means[labels]).T.cov(correction=0)
    sphere = covariance.diag().mean() * torch.eye(len(covariance))
    directions = torch.linalg.solve(covariance.lerp(sphere, shrinkage), means.T)
    offsets = (means.T * directions).sum(0) / 2
    return F.normalize(queries(kept["slow"], mirror)) @ directions - offsets


def kernel(
    kept: Snapshot,
    of: str = "slow",
    sharpness: float = 0.7,
    ridge: float = 0.2,
    mirror: bool = False,
) -> Tensor:
    classifier = KernelHead(sharpness, ridge, torch.device("cpu"))
    classifier.fit(kept[of]["stored"], kept["stored_labels"], kept["classes"])
    return classifier(queries(kept[of], mirror))


PREDICTORS: dict[str, Callable[[Snapshot], Tensor]] = {
    "last weights": partial(head, of="last"),
    "average": head,
    "fast average": partial(head, of="fast"),
    "average + last weights": lambda kept: head(kept) + head(kept, "last"),
    "average, adjusted logits": partial(adjusted, of="slow"),
    "fast average, adjusted logits": partial(adjusted, of="fast"),
    "average, mirror": partial(head, mirror=True),
    "average, nearest mean": partial(discriminant, shrinkage=1.0),
    "average, LDA": partial(discriminant, shrinkage=0.3),
    "average, LDA, mirror": partial(discriminant, shrinkage=0.3, mirror=True),
    "average, kernel": kernel,
    "fast average, kernel": partial(kernel, of="fast"),
    "average, sharper kernel, mirror": partial(kernel, sharpness=1.5, ridge=0.5, mirror=True),
    "average, kernel, mirror": partial(kernel, mirror=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="the folder of one training")
    parser.add_argument("out", type=Path, help="a CSV file")
    options, accuracies = parser.parse_args(), {}
    for path in sorted(options.features.glob("*.pt")):
        kept = torch.load(path)
        hits = {name: p(kept).argmax(1) == kept["labels"] for name, p in PREDICTORS.items()}
        accuracies[int(path.stem)] = {
            name: 100 * h.float().mean().item() for name, h in hits.items()
        }
    if not accuracies:
        parser.error(f"{options.features} holds no features: run plus_trainings.py first")
    table = pd.DataFrame(accuracies).T.rename_axis("batch").round(2)
    table.to_csv(options.out, lineterminator="\n")
