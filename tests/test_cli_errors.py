"""Which errors the command line shortens to a line, and what its messages offer."""

import os
import re
import sys
import traceback
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch

from ocar_repro import OnlineLearner, UsageError, cli
from ocar_repro._benchmarks.metrics import SCHEDULES
from ocar_repro._build.presets import BENCHMARKS
from ocar_repro._run.experiment import Experiment
from ocar_repro._sweep import grid
from ocar_repro.cli import main

pytestmark = pytest.mark.usefixtures("one_thread")
SOURCE = """import sys, torch
from ocar_repro import Replay, UsageError
def loss(step):
    FAULT
def mine(setup, *, lr=0.1):
    return Replay(setup, lr, loss)
class Net(torch.nn.Linear):
    def forward(self, x):
        return loss(x)
def net(classes):
    return Net(64, classes)
class Outer(Replay):
    def observe(self, images, labels):
        return super().observe(images, labels)
def wrapped(setup, *, lr=1e20):
    return Outer(setup, lr)
"""
SHORT = "--benchmark digits --stop-after-task 1 --out out"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def write(fault):
    Path("mine.py").write_text(SOURCE.replace("FAULT", fault))


def refusal(capsys, command):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def shown(command):
    with pytest.raises((Exception, SystemExit)) as raised:
        main(command.split())
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("command", ["run --quiet", "tune"])
@pytest.mark.parametrize(
    "fault",
    [
        "torch.nn.functional.cross_entropy(step.logits[1:], step.labels)",
        "torch.load('absent.pt')",
        "sys.exit(3)",
    ],
)
def test_an_error_in_a_user_s_loss_keeps_its_traceback(fault, command):
    write(fault)
    assert 'mine.py", line 4' in shown(f"{command} {SHORT} --method mine.py:mine")


def test_so_does_one_in_a_user_s_network_or_in_an_import():
    write("return step.view(7)")
    assert 'mine.py", line 4' in shown(f"run {SHORT} --network mine.py:net")
    Path("mine.py").write_text("import torch\nint('x')")
    assert 'mine.py", line 2' in shown(f"run {SHORT} --method mine.py:mine")


def test_so_does_a_fault_of_ours(monkeypatch):
    monkeypatch.setattr(Experiment, "advance", partial(int, "x"))  # with no frame of this file
    assert "ValueError: invalid literal" in shown(f"run {SHORT}")


def test_a_fleet_logs_the_traceback_and_goes_on(capsys):
    write("int('x')")
    options = {"benchmark": "digits", "stop_after_task": 1, "no_probe": True, "out": Path("out")}
    jobs = grid.plan(methods=["mine.py:mine", "er"], seeds=[0], **options)
    assert main([*grid.command_of(jobs), "--quiet"]) == 1
    assert 'mine.py", line 4' in capsys.readouterr().err
    assert [job.is_finished for job in jobs] == [False, True]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"run {SHORT} --quiet --method mine.py:wrapped", "diverged"),
        (f"run {SHORT} --quiet --method mine.py:mine", "it needs images"),
        (f"run {SHORT} --method broken.py:mine", "line 1"),
        (f"run {SHORT} --method :mine", "cannot load"),
        (f"run {SHORT} --method torch:relu", "no signature"),
        (f"run {SHORT} --method mine.py:min", "It has: loss, mine, net, wrapped"),
        (f"run {SHORT}/../mine.py/below", "mine.py"),
        (f"sweep {SHORT} --methods er --slurm --time {'9' * 5000}", "bad time"),
        (f"tune {SHORT} --method er --search lr=None:1", "bad value"),
        (f"tune {SHORT} --search fisher=probe:exact", "Choose from: lr, ema"),
        ("tune --benchmark digits --method er --out study", "study.log is damaged"),
        (f"sweep {SHORT} --methods er --tuned study", "no finished trial"),
        ("report absent", "not a folder"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_usage_error_is_one_line(command, message, capsys):
    write("raise UsageError('it needs images')")
    Path("broken.py").write_text("def mine(")
    Path("study").mkdir()
    Path("study/study.log").write_text("torn\nlines\n")
    assert message in refusal(capsys, command)


@pytest.mark.skipif(sys.platform == "win32", reason="any name has a home folder there")
def test_a_tilde_without_its_slash_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--out", "~no-such-user/run"])
    assert "no known home folder" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text_is_printed_as_it_is(monkeypatch):
    out = os.fsdecode(b"caf\xe9")
    with open("printed", "w", encoding="utf-8") as console:
        monkeypatch.setattr(sys, "stdout", console)
        assert main(["run", *SHORT.split(), "--method=er", "--quiet", "--out", out]) == 0
    assert b"caf\xe9" in Path("printed").read_bytes()


def test_the_help_and_the_errors_list_the_benchmarks_that_a_command_takes(capsys, monkeypatch):
    taken = BENCHMARKS.keys() - {"tensors"}  # which needs data in memory
    assert set(chain(*cli.BENCHMARKS.values())) == taken
    offered = refusal(capsys, "run --benchmark tensor --out out").partition("Choose from: ")[2]
    assert set(offered.split(", ")) == taken
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    assert {*taken, *SCHEDULES} <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_a_learner_offers_only_the_settings_that_it_takes():
    def offered(function, *arguments):
        with pytest.raises(UsageError, match="Choose from") as raised:
            function(*arguments, task=1)
        return set(re.findall(r"\w+", str(raised.value)))

    model = torch.nn.Linear(2, 2)
    names = offered(OnlineLearner, model, "er")
    assert "memory_size" in names and not names & {"tasks", "validation", "blurry"}
    learner = OnlineLearner(model, "er")
    learner.observe(torch.randn(4, 2), [0, 1, 0, 1])
    learner.save("learner.pt")
    names = offered(OnlineLearner.load, "learner.pt", model)
    assert "lr" in names and "memory_size" not in names


def test_tune_names_the_numbers_that_it_does_not_search(capsys):
    assert main(f"tune {SHORT} --method mir --trials 1".split()) == 0
    assert "Searching lr, and not candidates" in capsys.readouterr().err
