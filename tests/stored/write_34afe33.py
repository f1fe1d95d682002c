"""What release 34afe33 stored, for `test_stored.py`. Run it with that release installed:

cd tests && python -m stored.write_34afe33 stored/34afe33.zip
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from ocar_repro import OnlineLearner, run

METHODS = ["ocar-auto", "er-max", "ocar-max", "ranpac"]
LEARNERS = [*METHODS, "ocar-plus", "ocar-auto regression", "ocar regression", "er regression"]


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


def samples(name):
    generator, y = torch.Generator().manual_seed(0), torch.arange(240) // 60
    x = torch.randn(240, 4, generator=generator) + 2 * torch.eye(4)[y]
    return x, 100 + 30 * x[:, 0] if name.endswith("regression") else y


def settings(name):
    return {"memory_size": 20} | ({"projections": 16} if name == "ranpac" else {})


def train(name, out, tasks):
    options = {"data": samples(name), "network": network, "set": settings(name) | {"tasks": 2}}
    options |= {"out": out, "stop_after_task": tasks, "quiet": True, "device": "cpu", "threads": 1}
    return run(method=name, **options, eval="every")


def blurred(out, tasks, blurry=True):
    options = {"benchmark": "digits", "method": "er", "set": {"blurry": blurry, "memory_size": 20}}
    options |= {"network": lambda classes: nn.Sequential(nn.Flatten(), nn.Linear(64, classes))}
    return run(**options, out=out, stop_after_task=tasks, quiet=True, device="cpu", threads=1)


def answers(learner, name):
    """Before and after the second half of the samples."""
    x, y = samples(name)
    ask = learner.predict if y.is_floating_point() else learner.predict_proba
    before = ask(x[::10])
    learner.observe(x[120:], y[120:])
    return before, ask(x[::10])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected = Path(scratch), {}
        for name in METHODS:
            train(name, folder / name, 1)
            shutil.copytree(folder / name, whole := folder / "whole")
            aaa = train(name, whole, 2)["aaa"]
            chances = OnlineLearner.load(whole, network()).predict_proba(samples(name)[0][::10])
            expected[f"run of {name}"] = aaa, chances
            shutil.rmtree(whole)
        blurred(folder / "blurry", 1)
        expected["blurry"] = blurred(None, 2)["test_accuracy"]
        for name in LEARNERS:
            torch.manual_seed(0)
            learner = OnlineLearner(network(), name.split()[0], **settings(name))
            learner.observe(*(half[:120] for half in samples(name)))
            learner.save(folder / f"{name} learner.pt")
            expected[name] = answers(learner, name)
        torch.save(expected, folder / "expected.pt")
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", scratch)
