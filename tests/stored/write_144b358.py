"""What release 144b358 stored, for `test_stored.py`. Run it with that release installed:

python tests/stored/write_144b358.py tests/stored/144b358.zip
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from ocar_repro import Ocar, Replay, run
from ocar_repro.cli import main

NAMES = "er gdumb agem er-lwf mir rar derpp er-ace scr onpro ocm lpr ocar ocar-derpp ocar-ace"
NAMES += " er-plus ocar-plus"
STUDY = ["tune", "--benchmark", "digits", "--method", "er", "--stop-after-task", "1"]
STUDY += ["--device", "cpu", "--threads", "1"]


class Averaging(Replay):
    """A subclass by the guide, with attributes that a later version might have wanted to name."""

    saved = ("bias", "batches_seen", "scores")

    def __init__(self, setup):
        super().__init__(setup, 0.1, preconditioner=Ocar(setup, 0.1))
        self.bias, self.batches_seen, self.scores = torch.zeros(4), 0, []
        self.draw = self.finish = self.classes = self.store = "mine"

    def loss(self, step):
        images, rows = self.setup.memory.draw(3)
        x = self.setup.views.augmented(images, self.setup.generator(str(self.batches_seen)))
        logits = torch.cat([step.logits, self.setup.model(x)[:, : step.classes]])
        return nn.functional.cross_entropy(logits, torch.cat([step.labels, rows]))

    def observe(self, images, labels):
        self.batches_seen += 1
        self.scores.append(float(loss := super().observe(images, labels)))
        self.bias.lerp_(self.setup.model.head.bias.detach(), 0.1)
        return loss

    def predict(self, images):
        return super().predict(images.flip(2))


def averaging(setup):
    return Averaging(setup)


METHODS = {name: name for name in NAMES.split()} | {"averaging": averaging}


class Norm(nn.BatchNorm2d):
    def extra_repr(self):
        return ""  # it enters the network's digest, and differs between versions of PyTorch


def network(classes):
    layers = nn.Conv2d(1, 2, 3), Norm(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, classes)
    return nn.Sequential(*layers)


def train(name, out, tasks):
    generator, y = torch.Generator().manual_seed(0), torch.arange(160) % 4
    patterns = torch.randint(128, (4, 1, 4, 4), generator=generator)
    x = (patterns[y] + torch.randint(128, (160, 1, 4, 4), generator=generator)).byte()
    settings = {"memory_size": 30, "validation": 0.2, "augment": True, "tasks": 2}
    settings |= {"er-lwf": {"teacher_every": 2}, "lpr": {"refresh_passes": 4}}.get(name, {})
    settings |= {"gdumb": {"epochs": 5}, "ocar-derpp": {"logit_weight": 1}}.get(name, {})
    options = {"data": (x, y), "network": network, "set": settings, "eval": "every", "threads": 1}
    options |= {"out": out, "stop_after_task": tasks, "quiet": True, "device": "cpu"}
    return run(method=METHODS[name], **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in METHODS:
            train(name, Path(scratch, name), 1)
            whole = Path(scratch, "whole")
            result = train(name, whole, 2)
            weights = torch.load(whole / "checkpoint.pt")["learner"]["model"]
            end = {"weights": weights, "aaa": result["aaa"], "probed_acc": result["probed_acc"]}
            torch.save(end, Path(scratch, f"{name}.pt"))
            shutil.rmtree(whole)
        main([*STUDY, "--trials", "2", "--out", f"{scratch}/study"])
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", scratch)
