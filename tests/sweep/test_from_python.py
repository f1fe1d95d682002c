"""`sweep`, `tune` and `report` as functions, with what a notebook holds."""

import pytest
import torch
from torch import nn

from ocar_repro import Replay, UsageError, report, run, sweep, tune
from ocar_repro.cli import main

Y = torch.arange(200) % 4
DATA = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)) + Y[:, None], Y
STREAM = {"data": DATA, "quiet": True, "device": "cpu", "threads": 1}


def mine(setup, *, lr=0.1, unused=1):
    return Replay(setup, lr)


def test_a_sweep_gives_what_each_run_gives_and_is_reported(tmp_path, capsys):
    options = {"set": {"passes": 1, "mine:lr": 0.3}, "vary": {"unused": [1, 2]}, "no_probe": True}
    runs = sweep(["er", mine], seeds=range(2), out=tmp_path, **options, **STREAM)
    assert runs["method"].tolist() == ["er"] * 2 + ["mine"] * 4
    assert runs["path"].iloc[-1] == str(tmp_path / "mine-unused=2/seed1")
    alone = run(method=mine, seed=1, set={"passes": 1, "lr": 0.3}, no_probe=True, **STREAM)
    assert runs["test_accuracy"].iloc[-1] == alone["test_accuracy"]
    again = sweep([mine], seeds=[1], out=tmp_path, **options, **STREAM)
    assert again["train_seconds"].tolist() == runs["train_seconds"].iloc[[3, 5]].tolist()
    assert (report(tmp_path) / "report.tex").exists()
    assert "mine (unused=2" in capsys.readouterr().out.replace("passes=1, ", "")


def test_the_command_finds_the_function_s_runs_finished(tmp_path, capsys):
    options = {"benchmark": "digits", "stop_after_task": 1, "no_probe": True, "quiet": True}
    sweep(["ER"], out=tmp_path, vary={"lr": [0.1]}, **options)
    command = "sweep --benchmark digits --methods er --vary lr=0.1 --stop-after-task 1 --no-probe"
    assert main([*command.split(), "--out", str(tmp_path)]) == 0
    assert "1 runs, 1 finished" in capsys.readouterr().out


def test_a_run_that_diverges_does_not_stop_the_others(tmp_path):
    with pytest.warns(UserWarning, match="diverged"):
        runs = sweep(["er"], vary={"lr": [1e29, 0.1]}, out=tmp_path, no_probe=True, **STREAM)
    assert runs["config.lr"].tolist() == [0.1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"methods": "er"}, "methods takes a list"),
        ({"seeds": 3}, "seeds takes a list"),
        ({"seeds": range(10**12)}, "10,000 seeds"),
        ({"methods": []}, "needs a method"),
        ({"methods": [mine, lambda setup: None, lambda setup: 1]}, "same name"),
        ({"vary": {"lr": [0.1, -1]}}, "lr=-1"),
        ({"data": iter([DATA])}, "iterator"),
    ],
)
def test_a_mistake_is_refused_before_any_run(changes, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        sweep(**{"methods": ["er"], "out": tmp_path} | STREAM | changes)
    assert not list(tmp_path.iterdir())


def test_tuning_leaves_a_useless_rate_and_a_sweep_takes_its_values(tmp_path):
    def timid(setup, *, lr=1e-6):
        return Replay(setup, lr)

    options = {"network": nn.Linear(3, 4), **STREAM}
    best = tune(timid, trials=6, search={"lr": (1e-6, 1)}, out=tmp_path / "study", **options)
    assert best["lr"] > 1e-3
    runs = sweep([timid], tuned=[tmp_path / "study"], out=tmp_path, no_probe=True, **options)
    assert runs["config.lr"].item() == best["lr"]


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"network": nn.Linear(3, 4)}, "network"), ({"set": {"label_noise": 0.2}}, "label_noise")],
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_study_is_not_continued_with_or_without_a_further_setting(other, cause, first, tmp_path):
    both = [{}, other]
    tune("er", trials=1, out=tmp_path, **STREAM, **both[first])
    with pytest.raises(FileExistsError, match=cause):
        tune("er", trials=2, out=tmp_path, **STREAM, **both[1 - first])
