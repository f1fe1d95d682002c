"""`ocar sweep` and `ocar tune`."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from ocar_repro import load_runs, run
from ocar_repro._benchmarks.datasets import load_digits
from ocar_repro._build.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._sweep import local
from ocar_repro._sweep.grid import parse_seeds, plan
from ocar_repro._sweep.slurm import parse_minutes
from ocar_repro._sweep.tuning import search_space, tune, validation_score
from ocar_repro.cli import main

SHORT = ["--benchmark", "digits", "--device", "cpu", "--stop-after-task", "1"]
OWN = """
import pathlib, signal, time
from ocar_repro import Replay

class Slow(Replay):
    def observe(self, images, labels):
        if pathlib.Path("slow").exists():  # then this batch lasts until the run is told to stop
            told, theirs = [], {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR2)}
            for number in theirs:
                signal.signal(number, lambda number, _: told.append(number))
            pathlib.Path("training").touch()
            while not told and pathlib.Path("slow").exists():
                time.sleep(0.02)
            for number, handler in theirs.items():
                signal.signal(number, handler)
            for number in told:
                signal.raise_signal(number)
        return super().observe(images, labels)

def mine(setup, *, lr=0.1):
    return Slow(setup, lr)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def wait_for(path, process=None):
    while not path.exists():
        assert process is None or process.poll() is None, f"it ended before {path} appeared"
        time.sleep(0.05)
    path.unlink()


def test_a_sweep_stops_resumes_skips_and_names_a_failure(project, capsys):
    command = ["sweep", *SHORT, "--no-probe", "--methods", "own.py:mine,er", "--out", "grid"]
    command += ["--jobs", "1", "--set", "er:lr=1e20", "passes=1"]
    (project / "slow").touch()
    with subprocess.Popen([sys.executable, "-m", "ocar_repro", *command]) as sweep:
        wait_for(project / "training", sweep)
        sweep.send_signal(signal.SIGTERM)
    folder = project / "grid/own.py.mine/seed0"
    assert sweep.returncode == 143 and not (project / "grid/er").exists()
    assert torch.load(folder / "checkpoint.pt")["progress"]["batches"] == 1
    (project / "slow").unlink()
    assert main(command) == 1
    assert "1 of 2 runs failed:\n  er seed 0: training diverged" in capsys.readouterr().err
    assert load_runs("grid")[["method", "config.passes"]].values.tolist() == [["own.py:mine", 1]]
    finished = ["sweep", *SHORT, "--no-probe", "--methods", "own.py:mine", "--out", "grid"]
    assert main([*finished, "--set", "passes=1"]) == 0
    assert "1 runs, 1 finished" in capsys.readouterr().out
    assert main(["report", "grid"]) == 0 and "own.py:mine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "er,oscar"], "Did you mean ocar"),
        (["--methods", "er", "--seeds", "a-b"], "as in 0-4"),
        (["--methods", "er", "--set", "ema=0.1"], "unknown setting 'ema'"),
        (["--methods", "er", "--set", "ocar:lr=1"], "method in this sweep"),
        (["--methods", "er", "--partition", "gpu"], "needs --slurm"),
        (["--methods", "er", "--slurm", "--time", "2h"], "bad time"),
    ],
)
def test_a_bad_sweep_starts_nothing(arguments, message, project, capsys):
    assert main(["sweep", *SHORT, "--out", "grid", *arguments]) == 1
    assert message in capsys.readouterr().err and not (project / "grid").exists()


def test_seeds_are_lists_and_ranges():
    assert parse_seeds("0-2,100") == [0, 1, 2, 100]
    with pytest.raises(ValueError, match="as in 0-4"):
        parse_seeds("4-0")


def test_a_setting_reaches_the_methods_that_have_it_and_a_method_s_own_wins(tmp_path):
    settings = ["ocar:lr=0.01", "lr=0.5", "ema=0.2"]
    jobs = plan(benchmark="digits", methods=["ER", "ocar"], seeds=[0], out=tmp_path, set=settings)
    er, ocar = ([word for word in job.arguments if word.startswith("--set=")] for job in jobs)
    assert er == ["--set=lr=0.5"]
    assert ocar == ["--set=lr=0.01", "--set=ema=0.2"]


def test_a_failed_run_is_known_by_its_folder_and_the_other_finishes(tmp_path):
    """Both share a process, and the one that fails leaves the result of an earlier sweep."""
    run(benchmark="digits", method="er", stop_after_task=1, out=tmp_path / "er/seed0", threads=1)
    grid = {"benchmark": "digits", "methods": ["er", "er-ace"], "seeds": [0], "out": tmp_path}
    grid |= {"set": ["er:lr=0.123"], "stop_after_task": 1, "no_probe": True}
    slots = local.local_slots(1, "cpu", None)
    failures = local.run_locally(plan(**grid), slots, tmp_path / "logs", fleet_size=2)
    assert list(failures) == ["er seed 0"]
    assert "holds a different configuration" in failures["er seed 0"]
    assert [job.is_finished for job in plan(**grid)] == [False, True]


def test_time_limits_mean_what_they_mean_to_sbatch():
    times = ["90", "5:30", "4:00:00", "1-12", "1-0:30"]
    assert [parse_minutes(text) for text in times] == [90, 6, 240, 2160, 1470]
    with pytest.raises(ValueError, match="as in 4:00:00"):
        parse_minutes("2h")


def test_gpus_get_a_slot_each(monkeypatch):
    monkeypatch.setattr(local, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [slot[0][-1] for slot in local.local_slots(None, None, None)] == ["0", "1"]
    assert [slot[0][-1] for slot in local.local_slots(3, None, None)] == ["0", "1", "0"]


@pytest.mark.skipif(
    "OCAR_SLURM_PARTITION" not in os.environ, reason="OCAR_SLURM_PARTITION is not set"
)
def test_a_slurm_job_saves_and_requeues_itself(project, capsys):
    command = ["sweep", *SHORT, "--no-probe", "--methods", "own.py:mine", "--seeds", "0-1"]
    command += ["--out", "grid", "--slurm", "--partition", os.environ["OCAR_SLURM_PARTITION"]]
    (project / "slow").touch()
    assert main([*command, "--jobs", "1", "--no-wait"]) == 0
    job = (note := project / "grid/logs/own.py.mine-seed0.job").read_text()
    wait_for(project / "training")
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    (project / "slow").unlink()
    assert main(command) == 0 and note.read_text() == job
    assert "Requeued job" in (project / f"grid/logs/{job}_0_log.out").read_text()
    options = {"benchmark": "digits", "device": "cpu", "threads": 1, "stop_after_task": 1}
    assert load_runs("grid")["aaa"][0] == run(method="own.py:mine", **options)["aaa"]


def test_tuning_prints_a_line_that_run_takes_and_never_scores_test_images(
    project, capsys, monkeypatch
):
    score = Experiment._hits

    def validation_only(experiment, images, *rest):
        assert images is experiment.train[0]
        return score(experiment, images, *rest)

    command = ["tune", *SHORT, "--method", "own.py:mine", "--out", "study", "--set", "passes=1"]
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "_hits", validation_only)
        assert main([*command, "--metric", "aaa", "--trials", "3"]) == 0
    *trials, best, _, line = capsys.readouterr().out.splitlines()
    assert len(trials) == 3 and trials[0].endswith("lr=0.1")
    options = {"benchmark": "digits", "method": "own.py:mine", "seed": 100, "stop_after_task": 1}
    result = run(**options, set=line.split()[1:], no_probe=True)
    assert f"{result['aaa']:.1f}" in best
    assert main(command) == 1 and "study with another" in capsys.readouterr().err


@pytest.mark.usefixtures("one_thread")
def test_a_resumed_search_equals_an_unbroken_one_and_tries_the_defaults(tmp_path):
    config = configure("digits", "er", 100, "tasks")
    digits = load_digits()
    cpu = torch.device("cpu")
    options = {"space": search_space(config), "tasks": 2, "metric": "acc"}
    logs = {"halves": [], "whole": []}
    for name, trials in [("halves", 2), ("halves", 4), ("whole", 4)]:
        best, _ = tune(
            config,
            digits,
            cpu,
            trials=trials,
            out=tmp_path / name,
            tell=logs[name].append,
            **options,
        )
    assert logs["halves"] == logs["whole"]
    assert best >= validation_score(Experiment(config, digits, cpu, 2), "acc")


def test_the_search_leaves_out_what_is_set_or_known():
    space = search_space(configure("cifar100", "ocar-ace", settings="damping_growth=0"))
    assert list(space) == ["lr", "ema", "new_weight"] and space["new_weight"].high == 1
    ((key, limits),) = search_space(configure("digits", "mir"), ["Candidates=20:50"]).items()
    assert (key, limits.low, limits.high, limits.step) == ("candidates", 20, 50, 1)
    with pytest.raises(ValueError, match="low:high"):
        search_space(configure("digits", "er"), ["lr=0.1"])


def test_a_sweep_takes_what_tune_found(tmp_path, capsys):
    study = ["--trials", "3", "--set", "new_weight=0.3", "momentum=0.5", "--out", str(tmp_path)]
    assert main(["tune", *SHORT, "--method", "er-ace", *study]) == 0
    printed = dict(word.split("=") for word in capsys.readouterr().out.splitlines()[-1].split()[1:])

    def settings(methods=("er", "er-ace"), benchmark="digits", tuned=(tmp_path,), **options):
        jobs = plan(
            benchmark=benchmark, methods=methods, seeds=[0], out=tmp_path, tuned=tuned, **options
        )
        return [dict(a.split("=")[1:] for a in j.arguments if "--set=" in a) for j in jobs]

    assert settings() == [{}, printed] and len(printed) == 3
    assert settings(set=["LR=0.5"])[1] == printed | {"lr": "0.5"}
    for wrong, message in [
        ({"methods": ["er"]}, "does not name"),
        ({"benchmark": "mnist"}, "tuned on digits"),
        ({"tuned": [tmp_path] * 2}, "two studies"),
        ({"tuned": [tmp_path / "none"]}, "holds no study"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            settings(**wrong)
    sweep = ["--methods", "er-ace", "--tuned", str(tmp_path), "--out", str(tmp_path / "runs")]
    assert main(["sweep", *SHORT, *sweep]) == 0
    assert load_runs(tmp_path / "runs")["config.lr"].tolist() == [float(printed["lr"])]
