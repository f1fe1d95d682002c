"""The `ocar` command itself: its help, its messages and its table of results."""

import subprocess
import sys
import traceback

import pytest

from ocar_repro import _commands
from ocar_repro._run import runner
from ocar_repro.cli import main

RESULT = {
    "method": "er",
    "config": {},
    "acc": 30.0,
    "aaa": 40.0,
    "wc_acc": 15.0,
    "wc_acc_is_upper_bound": True,
    "probed_acc": None,
    "eval": "sparse",
    "tasks": 3,
    "seed": 0,
    "train_seconds": 9,
}


def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, capsys):
    assert main(["run", "--method", "oscar", "--out", str(tmp_path / "run")]) == 1
    assert not (tmp_path / "run").exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert "Did you mean ocar" in line


def test_a_missing_metric_is_a_dash_and_a_sparse_worst_case_is_a_bound():
    lines = _commands.format_results([RESULT]).splitlines()
    assert lines[1].split()[1:5] == ["30.0", "40.0", "<=15.0", "-"]
    assert "upper bound" in lines[-1]


def test_one_frame_lies_between_main_and_the_run(tmp_path, monkeypatch):
    callers = []

    def run(**options):
        callers.extend(frame.name for frame in traceback.extract_stack()[:-1])
        return RESULT

    monkeypatch.setattr(runner, "run", run)
    assert main(["run", "--out", str(tmp_path)]) == 0
    assert callers[-2] == "main"


@pytest.mark.parametrize("command", ["run", "sweep", "tune"])
def test_the_help_uses_the_usual_terms(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert "replay buffer size" in text and "class-incremental" in text


def test_the_help_does_not_wait_for_torch():
    script = """
import sys
sys.modules["torch"] = None
from ocar_repro.cli import main
main(["--help"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sweep" in done.stdout and "_fleet" not in done.stdout
