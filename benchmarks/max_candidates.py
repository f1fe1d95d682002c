"""Score each way of predicting on the validation data, with weights from `max_trainings.py`.

    python benchmarks/max_candidates.py FILE fast FOLDER/short/*/1[56]00.pt

Snapshots that FILE already holds are skipped.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from max_trainings import RATES, TASK_BATCHES, Recipe, experiment_on
from torch import Tensor

from ocar_repro._data.streams import Task
from ocar_repro._learners.kernel_head import KernelHead
from ocar_repro._learners.replay import SCORE_TO_LOGIT
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing

COLUMNS = ["stream", "training", "batch", "average", "predictor", "accuracy", "newest"]
Row = tuple[str, float, float]


@torch.no_grad()
def predictions(experiment: Experiment, average: str, images: Tensor) -> dict[str, Tensor]:
    learner, memory = experiment.learner, experiment.setup.memory
    network, classes = getattr(learner, average), learner.classes_seen()
    stored, rows = memory.read(memory.filled())
    stored, plain, mirrored = (
        learner.evaluate_network(network.features, x) for x in (stored, images, images.flip(2))
    )
    kernel, both = KernelHead(0.7, 0.2, images.device), (plain + mirrored) / 2
    kernel.fit(stored, rows, classes)

    def two_heads(features: Tensor) -> Tensor:
        return network.head(features)[:, :classes] + SCORE_TO_LOGIT * kernel(features)

    return {
        "head": network.head(both)[:, :classes],
        "kernel": kernel(both),
        "both": two_heads(both),
        "both, no mirror": two_heads(plain),
    }


def validation_at(batch: int, tasks: list[Task], experiment: Experiment) -> list[Tensor]:
    "The validation images of the tasks up to that of `batch`, and their labels."
    rows = torch.cat([task.validation for task in tasks[: (batch - 1) // TASK_BATCHES + 1]])
    return [array[rows] for array in experiment.train]


def accuracies(scored: dict[str, Tensor], labels: Tensor, experiment: Experiment) -> Iterator[Row]:
    "Each predictor's accuracy on all the `labels`, and on the newest task's."
    label_of_row = torch.tensor(list(experiment.learner._rows))
    is_newest = torch.isin(labels, label_of_row[-5:])
    for name, logits in scored.items():
        hits = 100.0 * (label_of_row[logits.argmax(1)] == labels)
        yield name, round(hits.mean().item(), 2), round(hits[is_newest].mean().item(), 2)


def score(experiment: Experiment, snapshot: Path, average: str) -> Iterator[Row]:
    experiment.learner.load_state_dict(torch.load(snapshot)[0])
    images, labels = validation_at(int(snapshot.stem), experiment.tasks, experiment)
    return accuracies(predictions(experiment, average, images), labels, experiment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("average", choices=RATES)
    parser.add_argument("snapshots", type=Path, nargs="+")
    options = parser.parse_args()
    if not options.out.exists():
        options.out.write_text(",".join(COLUMNS) + "\n")
    done = set(pd.read_csv(options.out)[COLUMNS[:4]].itertuples(index=False, name=None))
    experiment = experiment_on("full", Recipe(rule="er"))  # it only holds the weights
    for snapshot in options.snapshots:
        key = *snapshot.parts[-3:-1], int(snapshot.stem), options.average
        if key not in done:
            rows = [(*key, *row) for row in score(experiment, snapshot, options.average)]
            with options.out.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    with computing(threads=1):
        main()
