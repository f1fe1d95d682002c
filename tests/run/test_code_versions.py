"""Runs, sweeps, studies and reports after a user's code has changed, or this package has."""

import ast
import hashlib
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from ocar_repro import OnlineLearner, run
from ocar_repro._report.summary import summarise
from ocar_repro._sweep import grid
from ocar_repro.cli import main

pytestmark = pytest.mark.usefixtures("one_thread")
SOURCE = """
import torch.nn.functional as F
from torch import nn
from ocar_repro import Replay
from beside import WEIGHT

def loss(step):
    return WEIGHT * F.cross_entropy(step.logits, step.labels, label_smoothing=0.0)

def mine(setup, *, lr=0.1):
    return Replay(setup, lr, loss)

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(F.dropout(x.flatten(1), 0.1, self.training))

def net(classes):
    return Net(nn.Linear(64, classes))
"""
SHORT = {"benchmark": "digits", "no_probe": True, "stop_after_task": 1, "set": ["passes=1"]}
TUNE = "tune --benchmark digits --method mine.py:mine --stop-after-task 1 --out study".split()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(SOURCE)
    Path("beside.py").write_text("WEIGHT = 1")
    yield
    sys.modules.pop("beside", None)


def edit(old, new, file="mine.py"):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    sys.modules.pop("beside", None)


def train(out="runs/0", method="mine.py:mine", **options):
    return run(method=method, out=out, quiet=True, eval="tasks", **SHORT | options)


def loaded(name):
    return runpy.run_path("mine.py")[name]


def planned(**options):
    grid_options = {"methods": ["mine.py:mine"], "seeds": [0], "out": Path("runs"), "eval": "tasks"}
    return grid.plan(**grid_options | SHORT | options)


def seeds_by_row():
    rows = [row for table in summarise(Path("runs")) for row in table.rows]
    return sorted(sorted(row.by_seed("Acc").index) for row in rows)


@pytest.mark.parametrize("given", [lambda name: f"mine.py:{name}", loaded], ids=["named", "passed"])
@pytest.mark.parametrize(
    ("option", "name", "change"),
    [
        ("method", "mine", ("smoothing=0.0", "smoothing=0.5")),
        ("method", "mine", ("1", "2", "beside.py")),
        ("network", "net", ("0.1, self", "0.5, self")),  # which no prediction shows
    ],
)
def test_only_an_edit_that_is_reached_makes_another_version(option, name, change, given):
    def own(seed):
        return train(f"runs/{seed}", seed=seed, **{"method": "er", option: given(name)})

    first = own(0)
    edit("def loss", "def unrelated(): pass\n\n# A comment.\ndef loss")
    assert own(0) == first
    own(1)
    edit(*change)
    with pytest.raises(FileExistsError, match="different configuration"):
        own(0)
    own(2)
    assert seeds_by_row() == [[0, 1], [2]]


def test_what_cannot_be_followed_is_neither_reused_nor_averaged():
    edit("def loss(step):", "BATCHES = (n for n in [1])\ndef loss(step):\n    BATCHES")
    for seed in (0, 1):
        with pytest.warns(UserWarning, match="BATCHES leads to a generator.*cannot be resumed"):
            train(f"runs/{seed}", seed=seed)
    with pytest.raises(FileExistsError, match="BATCHES leads to a generator"):
        train()
    assert seeds_by_row() == [[0], [1]]


def test_a_sweep_says_at_once_that_a_method_differs_at_each_loading():
    edit("def loss", "import torch\nWEIGHT = torch.rand(())\ndef loss")
    with pytest.warns(UserWarning, match="another version each time"):
        planned()


def source_digest():
    "As release d455b8f made it."
    return hashlib.sha256(ast.unparse(ast.parse(SOURCE)).encode()).hexdigest()[:12]


def make_earlier(folder, **config):
    result = json.loads(Path(folder, "result.json").read_text())
    checkpoint = torch.load(Path(folder, "checkpoint.pt"))
    result["config"] |= config
    checkpoint["config"] |= config
    Path(folder, "result.json").write_text(json.dumps(result))
    torch.save(checkpoint, Path(folder, "checkpoint.pt"))
    return result


def test_an_earlier_release_s_run_goes_on_while_its_file_is_unchanged(recwarn):
    (job,) = planned(network="mine.py:net")
    options = {"out": job.folder, "network": "mine.py:net"}
    train(**options)
    digests = {"method_code": source_digest(), "network": f"mine.py:net@{source_digest()}"}
    stored = make_earlier(job.folder, **digests)
    assert train(**options) == stored and recwarn.pop().message.args[0].count("earlier release")
    assert not grid.unfinished(planned(network="mine.py:net")) and recwarn.pop()
    assert OnlineLearner.load(job.folder, "mine.py:net", method="mine.py:mine").classes
    edit("smoothing=0.0", "smoothing=0.5")
    with pytest.raises(FileExistsError, match="method_code is"):
        train(**options)
    edit("smoothing=0.5", "smoothing=0.0")

    options["stop_after_task"] = 2
    further = train(**options)
    assert digests.items() <= further["config"].items()
    recwarn.clear()
    edit("def loss", "def unrelated(): pass\ndef loss")
    assert train(**options) == further and not recwarn
    edit("def unrelated(): pass\n", "")
    edit("1", "2", "beside.py")  # which the earlier digest does not see
    with pytest.raises(FileExistsError, match="method_code is"):
        train(**options)


def test_runs_that_an_earlier_release_could_not_tell_apart_stay_apart():
    for seed in (0, 1):
        train(f"runs/{seed}", seed=seed)
        make_earlier(f"runs/{seed}", method_code="unknown")
    with pytest.raises(FileExistsError, match="method_code is unknown"):
        train()
    assert seeds_by_row() == [[0], [1]]


def test_an_earlier_release_s_study_goes_on_and_then_notices_an_edit(capsys):
    assert main([*TUNE, "--trials", "1"]) == 0
    (job,) = planned()
    journal = Path("study/study.log")
    code = job.run_folder.identity["config"]["method_code"]
    journal.write_text(journal.read_text().replace(code, source_digest()))
    assert main([*TUNE, "--trials", "2"]) == 0 and "earlier release" in capsys.readouterr().err
    edit("1", "2", "beside.py")
    assert main([*TUNE, "--trials", "3"]) == 1 and "another method_code" in capsys.readouterr().err
