"""Train one candidate for `ocar-max`, and keep the weights that `max_candidates.py` scores.

    python benchmarks/max_trainings.py FOLDER short "distill=2 mix=1"

The stream is CIFAR-100 on seed 100, and no test image is scored. A way of predicting does not
change training, so one training serves all of them.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ocar_repro import Ocar, Replay, Setup, Step
from ocar_repro._learners.auto import AutoReplay, PacedOcar
from ocar_repro._learners.average import update_average
from ocar_repro._learners.losses import distillation_loss
from ocar_repro._parts.augment import crop_and_flip
from ocar_repro._parts.memory import Drawn
from ocar_repro._parts.networks import copy_of
from ocar_repro._run.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.runner import load_data

SEED, VALIDATION, TASK_BATCHES = 100, 0.2, 200  # 100 validation images of each class
STREAMS = {"short": (8, 800), "full": (20, 2000), "late": (20, 2000)}  # tasks and memory
RATES = {"fast": 0.025, "medium": 0.01}


@dataclass
class Recipe:
    rule: str = "auto"  # the step: that of "auto", "plus" or "er"
    lr: float = 0.01
    trust: float = 1e-3
    damping: float = 0.003
    balance: float = 1.0
    distill: float = 0.0
    temperature: float = 2.0
    taught: str = "earlier"  # all rows on the classes that are not arriving, or "replayed" rows
    mix: float = 0.0  # the chance that a replayed image gets a patch of an incoming one
    smoothing: float = 0.0
    norm_gain: float = 1.0  # on the step of BatchNorm's scales and shifts
    shift: int = 0  # of crops with reflected borders, in place of the protocol's


def preconditioner(setup: Setup, recipe: Recipe) -> Any:
    if recipe.rule == "auto":
        return PacedOcar(setup, recipe.lr, recipe.damping, 0.002, recipe.trust, 10)
    return Ocar(setup, recipe.lr, refresh_every=10) if recipe.rule == "plus" else None


class Candidate(AutoReplay):
    saved = ("recent", *RATES)

    def __init__(self, setup: Setup, recipe: Recipe) -> None:
        super().__init__(setup, recipe.lr, preconditioner(setup, recipe), recipe.balance, 0.025)
        self.recipe = recipe
        for name in RATES:
            setattr(self, name, copy_of(self.average))

    def learn_batch(self, images: Tensor, rows: Tensor) -> Tensor:
        self._count_classes(rows)
        loss = Replay.learn_batch(self, images, rows)
        for name, rate in RATES.items():
            update_average(getattr(self, name), self.setup.model, rate, self.batches_seen())
        return loss

    def update_weights(self) -> None:
        for parameter in self.setup.model.features.parameters():
            if parameter.ndim == 1:
                parameter.grad *= self.recipe.norm_gain
        super().update_weights()

    def forward_pass(self, images: Tensor, labels: Tensor, drawn: Drawn) -> Step:
        new, classes, random = len(labels), self.classes_seen(), self.step_generator()
        both, views = torch.cat([images, drawn.images]), self.setup.views
        if shift := self.recipe.shift:
            both = F.pad(both, (0, 0, *[shift] * 4), mode="reflect")
            x = views.plain(crop_and_flip(both, -shift, True, random))
        else:
            x = views.augmented(both, random)
        labels = torch.cat([labels, drawn.labels])
        self.targets = F.one_hot(labels, classes).float()
        if self.recipe.mix and len(x) == 2 * new:
            self._paste(x, new)
        return Step(self.setup.model(x)[:, :classes], labels, new, classes, x)

    def _paste(self, x: Tensor, new: int) -> None:
        "Cover up to half of each replayed image with a square of an incoming one."
        chosen, area, *starts = torch.rand(4, new, 1, generator=self.step_generator())
        side = (area / 2 * (chosen < self.recipe.mix)).sqrt()
        pixels = (torch.arange(x.shape[2]) + 0.5) / x.shape[2]
        offsets = [pixels - start * (1 - side) for start in starts]
        down, across = ((offset >= 0) & (offset < side) for offset in offsets)
        box = down[:, None, :, None] & across[:, None, None, :]
        x[new:] = torch.where(box, x[:new], x[new:])
        self.targets[new:].lerp_(self.targets[:new], box.float().mean((1, 2, 3))[:, None])

    def adjusted_loss(self, step: Step) -> Tensor:
        recipe = self.recipe
        targets = self.targets.lerp(self._log_prior.softmax(0), recipe.smoothing)
        loss = F.cross_entropy(step.logits + self.balance * self._log_prior, targets)
        rows, columns = slice(step.new, None), torch.ones(step.classes, dtype=torch.bool)
        if recipe.taught == "earlier":
            rows, columns = slice(None), self.recent < 1e-3
        if not recipe.distill or step.new == len(step.labels) or columns.sum() < 2:
            return loss
        teacher = self.medium(step.inputs[rows])[:, : step.classes]
        pair = step.logits[rows][:, columns], teacher[:, columns]
        return loss + recipe.distill * distillation_loss(*pair, recipe.temperature)


def experiment_on(stream: str, recipe: Recipe) -> Experiment:
    def candidate(setup: Setup) -> Replay:
        return Candidate(setup, recipe)

    tasks, memory_size = STREAMS[stream]
    settings = {"validation": VALIDATION, "memory_size": memory_size}
    config = configure("cifar100", candidate, SEED, "tasks", settings)
    return Experiment(config, load_data(config, None), torch.device("cpu"), tasks, tested=False)


def train(stream: str, changes: str, out: Path, start: Path | None) -> None:
    given = dict(change.split("=") for change in changes.split())
    recipe = Recipe(**{key: type(getattr(Recipe, key))(value) for key, value in given.items()})
    experiment = experiment_on(stream, recipe)
    experiment.tasks = [replace(task, validation=task.validation[:50]) for task in experiment.tasks]
    out.mkdir(parents=True, exist_ok=True)
    if latest := max(out.glob("*.pt"), default=start):
        experiment.restore(*torch.load(latest))
    while not experiment.is_finished:
        experiment.advance()
        if (batch := experiment.progress.batches) % 100 == 0:
            torch.save(experiment.state(), out / f"{batch:04}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it gains about 100 MB for every 100 batches")
    parser.add_argument("stream", choices=STREAMS)
    parser.add_argument("changes", help="fields of Recipe, as name=value")
    parser.add_argument("--start", type=Path, help="a snapshot of another training to go on from")
    options = parser.parse_args()
    with computing(threads=1):
        out = options.folder / options.stream / options.changes
        train(options.stream, options.changes, out, options.start)
