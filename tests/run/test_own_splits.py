"""`validation_data`, and data from `file.py:function`."""

import pandas as pd
import pytest
import torch

from ocar_repro import UsageError, load_runs, run
from ocar_repro.cli import main

QUICK = {"quiet": True, "no_probe": True, "threads": 1, "device": "cpu"}


def split(samples, mark):
    labels = torch.arange(samples) % 4
    return torch.stack([labels, torch.full_like(labels, mark)], 1).float(), labels


def spied(**options):
    "The marks of the samples that are learnt from, and a run that is right only on the mark 2."
    marks = []

    class Spy:
        def observe(self, inputs, labels):
            marks.extend(inputs[:, 1].tolist())

        def predict(self, inputs):
            return inputs[:, 0].long().where(inputs[:, 1] == 2, -1)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    return marks, run(method=lambda setup: Spy(), **options, **QUICK)


@pytest.mark.parametrize("form", ["classes", "blurry", "tasks", "on disk"])
def test_validation_data_is_scored_and_never_learnt(form, monkeypatch):
    splits = {"data": split(200, 0), "test_data": split(80, 1), "validation_data": split(80, 2)}
    if form == "tasks":
        splits = {name: [pair, pair] for name, pair in splits.items()}
    if form == "on disk":
        monkeypatch.setattr("ocar_repro._data.storage._LARGEST_IN_MEMORY", 0)
    marks, result = spied(**splits, set={"blurry": "loose"} if form == "blurry" else {})
    assert marks == [0] * (400 if form == "tasks" else 200)
    assert (result["aaa"], result["acc"]) == (100, 0)
    assert result["data"]["train_images"] == len(marks)


def test_the_test_set_is_still_taken_from_the_data():
    marks, result = spied(data=split(200, 0), validation_data=split(20, 2))
    assert len(marks) == 160 and (result["aaa"], result["data"]["test_images"]) == (100, 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_data": split(1, 2)}, "validation_data has no sample of task"),
        ({"validation_data": (torch.ones(1, 2), [9])}, "class 9 has validation images but no"),
        ({"validation_data": (torch.ones(1, 3), [0])}, "training and the validation inputs differ"),
        ({"validation_data": [split(8, 2)] * 3}, "the same number of tasks"),
        ({"validation_data": split(8, 2), "set": {"validation": 0.1}}, "validation cannot be set"),
    ],
)
def test_validation_data_that_does_not_fit_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        spied(data=split(200, 0), **options)


SOURCE = """
import torch

noise = torch.randn(300, 4)

def pair():
    labels = torch.arange(300) % 4
    return noise + 5 * torch.eye(4)[labels], labels

def three():
    return {"data": pair(), "test_data": pair(), "validation_data": pair()}

def wrong():
    return {"train": pair()}
"""


def test_the_commands_take_their_data_from_a_function(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)
    command = "run --data mine.py:three --method er --no-probe --quiet --out runs/er/seed0".split()
    assert main(command) == 0
    # The sweep loads the data again, and must find that it is the same.
    assert main("sweep --data mine.py:three --methods er --no-probe --out runs".split()) == 0
    assert "1 runs, 1 finished" in capsys.readouterr().out
    (record,) = load_runs("runs").to_dict("records")
    assert record["acc"] > 95 and record["data.validation_images"] == 300
    assert len(pd.read_csv("runs/er/seed0/curve.csv"))
    assert main("tune --data mine.py:pair --method er --trials 1 --out study".split()) == 0
    for data, message in [
        ("mine.py:wrong", "must return the data"),
        ("mine.py", "name the function"),
    ]:
        assert main(["run", "--data", data, "--out", "other"]) == 1
        assert message in capsys.readouterr().err
