"""`ocar sweep`, `ocar tune` and `ocar report`."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import mistune
import pytest
import torch
from bs4 import BeautifulSoup

from ocar_repro import load_runs, run
from ocar_repro._build.config import configure
from ocar_repro._report import report, summary
from ocar_repro._run.experiment import Experiment
from ocar_repro._sweep import local
from ocar_repro._sweep.grid import plan
from ocar_repro._sweep.tuning import search_space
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


def test_the_search_leaves_out_what_is_set_or_known():
    space = search_space(configure("cifar100", "ocar-ace", settings="damping_growth=0"))
    assert list(space) == ["lr", "ema", "new_weight"] and space["new_weight"].high == 1
    ((key, limits),) = search_space(configure("digits", "mir"), ["Candidates=20:50"]).items()
    assert (key, limits.low, limits.high, limits.step) == ("candidates", 20, 50, 1)
    with pytest.raises(ValueError, match="low:high"):
        search_space(configure("digits", "er"), ["lr=0.1"])


@pytest.fixture
def records(request, tmp_path):
    """Copies of a real record, with some fields changed."""
    source = request.config.rootpath / "results/runs/cifar100/er/seed0"

    def make(config=(), **fields):
        folder = shutil.copytree(source, tmp_path / str(len(list(tmp_path.iterdir()))))
        record = json.loads((folder / "result.json").read_text()) | fields
        record["config"] |= {key: record[key] for key in ("method", "seed", "eval")} | dict(config)
        (folder / "result.json").write_text(json.dumps(record))

    return make


def test_a_report_by_hand(records, tmp_path):
    records(seed=0, acc=28, aaa=30, wc_acc=10, probed_acc=None)
    records(seed=0, acc=28, aaa=31, wc_acc=14, probed_acc=None, eval="sparse")
    records(seed=1, acc=30, aaa=34, wc_acc=16, probed_acc=None, eval="sparse")
    (table,) = summary.summarise(tmp_path)
    assert report.sections(table)[0][1] == [
        ["Method", "Seeds", "Acc", "AAA", "WC-Acc", "WC-Acc ≤, sparse"],
        ["er", "2", "29.0 ± 1.4", "32.0 ± 2.8", "10.0 (n=1)", "15.0 ± 1.4"],
        ["  published", "5", "28.2 ± 1.2", "36.6 ± 2.0", "12.5 ± 0.6", ""],
        ["  difference", "", "+0.8", "-4.6", "-2.5", ""],
    ]


def test_runs_that_trained_differently_stay_apart(records, tmp_path):
    records()
    records(seed=1, config={"passes": 1})
    records(seed=2, config={"memory_size": 500})
    records(seed=3, tasks=3)
    records(seed=4, data={"sha256": "0" * 64, "subset": "half"})
    tables = summary.summarise(tmp_path)
    assert [[len(row.records) for row in table.rows] for table in tables] == [[1, 1], [1], [1], [1]]
    assert [bool(table.paper("er")) for table in tables] == [True, False, False, False]


def test_names_stay_text_in_every_format(records, tmp_path):
    name = r"=_my_ 5% a&b|c $x^$ <i>*\e"
    records(method=name)
    records(method="_hidden")
    assert main(["report", str(tmp_path)]) == 0
    text = {
        s: (tmp_path / f"report/report.{s}").read_text("utf-8-sig") for s in ("md", "tex", "csv")
    }
    cells = BeautifulSoup(mistune.html(text["md"]), "html.parser").find_all("td")
    assert cells[0].text == name
    assert next(csv.DictReader(text["csv"].splitlines()))["method"] == f"'{name}"
    assert r"=\_my\_ 5\% a\&b\textbar{}c \$x\textasciicircum{}\$" in text["tex"]
    assert len(list(tmp_path.glob("report/table1-*.p??"))) == 6


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_the_latex_report_compiles_fits_the_page_and_keeps_names(records, tmp_path):
    names = ["5%a&b|c$x$#{}<i>\\e", "[first]", "*star", "a--b---c", "'a'\"b\"!`", "αλτΓ"]
    for name in ["er", "x_y~z^", *names]:
        records(method=name)
    records(method="a-method-whose-long-name-widens-the-table", eval="sparse")
    assert main(["report", str(tmp_path)]) == 0
    folder = tmp_path / "report"
    preamble = (folder / "report.tex").read_text("utf-8").splitlines()[0].removeprefix("% Needs")
    body = r"\begin{document}\input{report}\end{document}"
    (folder / "paper.tex").write_text(r"\documentclass{article}" + preamble + body)

    def output(*command):
        return subprocess.check_output(command, cwd=folder, encoding="utf-8", errors="replace")

    assert "Overfull" not in output("pdflatex", "-interaction=nonstopmode", "paper.tex")
    printed = output("pdftotext", "-raw", "paper.pdf", "-").replace(" ", "")
    assert [name for name in names if name not in printed] == []


def test_a_report_needs_runs(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1 and "no finished run" in capsys.readouterr().err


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
