"""Run `ocar-max` on the search's full stream, and score its predictor with each part taken away.

Only validation data is scored. The same command resumes.
"""

import argparse
import csv
from dataclasses import replace
from pathlib import Path

import torch
from max_candidates import accuracies, validation_at
from max_trainings import SEED, TASK_BATCHES, VALIDATION
from torch import Tensor

from ocar_repro._learners.kernel_head import KernelHead
from ocar_repro._learners.max import HEAD_WEIGHT, TaughtReplay
from ocar_repro._learners.replay import SCORE_TO_LOGIT
from ocar_repro._run.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.runner import load_data

TASKS, POSITIONS = (4, 8, 20), (5, 21, 101, 200)
MOMENTS = [(task - 1) * TASK_BATCHES + position for task in TASKS for position in POSITIONS]


@torch.no_grad()
def predictions(learner: TaughtReplay, images: Tensor) -> dict[str, Tensor]:
    memory, head, classes = learner.setup.memory, learner.frozen.head, learner.classes_seen()
    stored, rows = memory.read(memory.filled())
    stored, plain, mirrored = map(learner._features, (stored, images, images.flip(2)))
    both, last = (plain + mirrored) / 2, slice(-head.in_features, None)
    logits = head(both[:, last])[:, :classes]

    def without_credit(columns: slice) -> Tensor:
        kernel = KernelHead(learner.head.sharpness, learner.head.ridge, images.device)
        kernel.fit(stored[:, columns], rows, classes)
        return SCORE_TO_LOGIT * kernel(both[:, columns]) + HEAD_WEIGHT * logits

    return {
        "whole": learner.classify(both),
        "no mirror": learner.classify(plain),
        "no trained head": learner.head(both),
        "no credit": without_credit(slice(None)),
        "no credit or inner blocks": without_credit(last),
        "trained head alone": logits,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for snapshots")
    parser.add_argument("out", type=Path, help="a CSV file")
    options = parser.parse_args()
    config = configure("cifar100", "ocar-max", SEED, "tasks", {"validation": VALIDATION})
    experiment = Experiment(config, load_data(config, None), torch.device("cpu"), tested=False)
    tasks = experiment.tasks  # the experiment's own scores are not used, so they are kept cheap
    experiment.tasks = [replace(task, validation=task.validation[:1]) for task in tasks]
    options.folder.mkdir(parents=True, exist_ok=True)
    if latest := max(options.folder.glob("*.pt"), default=None):
        experiment.restore(*torch.load(latest))
    else:
        options.out.write_text("batch,predictor,accuracy,newest\n")
    while not experiment.is_finished:
        experiment.advance()
        if (batch := experiment.progress.batches) in MOMENTS:
            images, labels = validation_at(batch, tasks, experiment)
            scored = predictions(experiment.learner, images)
            rows = [(batch, *row) for row in accuracies(scored, labels, experiment)]
            with options.out.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
        if batch in MOMENTS or batch % TASK_BATCHES == 0:
            torch.save(experiment.state(), options.folder / f"{batch:04}.pt")


if __name__ == "__main__":
    with computing(threads=1):
        main()
