"""`run` and the command line, end to end."""

import json
import signal
import subprocess
import sys

import pandas as pd
import pytest
import torch
from filelock import FileLock
from PIL import Image

from ocar_repro import load_runs, plots, run
from ocar_repro._benchmarks.metrics import subsample
from ocar_repro._build.config import configure
from ocar_repro._methods.baselines.gdumb import GDumb
from ocar_repro._methods.methods import METHODS
from ocar_repro._run.bench import mid_stream, noise
from ocar_repro._run.experiment import Experiment
from ocar_repro.cli import main

SHORT = {"benchmark": "digits", "device": "cpu", "threads": 1, "quiet": True, "stop_after_task": 2}
COMMAND = ["run", "--benchmark", "digits", "--device", "cpu", "--threads", "1", "--quiet"]


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def assert_same_run(first, second):
    assert (first / "curve.csv").read_bytes() == (second / "curve.csv").read_bytes()
    results = [json.loads((folder / "result.json").read_text()) for folder in (first, second)]
    for key in ("acc", "aaa", "wc_acc", "probed_acc", "test_accuracy"):
        assert results[0][key] == results[1][key]
    states = [torch.load(folder / "checkpoint.pt")["learner"] for folder in (first, second)]
    weights = [state["model" if "model" in state else "classifier"] for state in states]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def refused(capsys, out, *arguments):
    assert main([*COMMAND, "--out", str(out), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_record_is_what_run_returns_and_load_runs_reads(tmp_path):
    result = run(**SHORT, out=tmp_path / "a" / "b", set=["lr=0.01"], seed=4)
    assert json.loads((tmp_path / "a/b/result.json").read_text()) == result
    assert (result["tasks"], result["seed"], result["wc_acc_is_upper_bound"]) == (2, 4, True)
    assert result["acc"] == pytest.approx(sum(result["test_accuracy"][-1]) / 2)
    run(**SHORT, out=tmp_path / "c", method="er", no_probe=True)
    runs = load_runs(tmp_path)
    assert runs["method"].tolist() == ["ocar", "er"] and runs["config.lr"][0] == 0.01
    assert runs["probed_acc"].isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="reached that task"):
        plots.plot_stability_gap(runs, task=3)


def test_a_sparse_curve_is_a_subsample_of_the_full_one(tmp_path):
    curves = {}
    for schedule in ("every", "sparse", "tasks"):
        run(**SHORT, eval=schedule, out=tmp_path / schedule, no_probe=True)
        curves[schedule] = pd.read_csv(tmp_path / schedule / "curve.csv")
        expected = subsample(curves["every"], schedule).reset_index(drop=True)
        pd.testing.assert_frame_equal(curves[schedule], expected)
    assert len(curves["every"]) > len(curves["sparse"]) > len(curves["tasks"]) == 3


@pytest.mark.parametrize(
    ("method", "number", "status"),
    [("ocar", signal.SIGINT, 130), *[(method, signal.SIGTERM, 143) for method in METHODS]],
)
def test_a_signal_saves_and_the_same_command_continues(
    method, number, status, tmp_path, monkeypatch
):
    advance = Experiment.advance

    def interrupted(experiment):
        if experiment.progress.batches == 35:
            signal.raise_signal(number)
        advance(experiment)

    command = [*COMMAND, "--method", method, "--stop-after-task", "2", "--out", str(tmp_path / "a")]
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "advance", interrupted)
        assert main(command) == status
    assert torch.load(tmp_path / "a/checkpoint.pt")["progress"]["batches"] == 36
    assert not (tmp_path / "a/result.json").exists()
    assert main(command) == 0
    run(**SHORT, method=method, out=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_gdumb_resumes_in_the_middle_of_its_fit(tmp_path, monkeypatch):
    finish_stream = GDumb.finish_stream

    def interrupted(learner):
        if learner.epoch == 40:
            signal.raise_signal(signal.SIGINT)
        return finish_stream(learner)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GDumb, "finish_stream", interrupted)
        run(**SHORT, method="gdumb", out=tmp_path / "a")
    assert torch.load(tmp_path / "a/checkpoint.pt")["learner"]["epoch"] == 41
    for name in "ab":
        result = run(**SHORT, method="gdumb", out=tmp_path / name)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert result["aaa"] is None and result["test_accuracy"][0] == []
    plots.plot_accuracy_matrix(result)


def test_iid_cannot_be_continued_as_another_mixture(tmp_path, capsys):
    assert run(**SHORT, method="iid", out=tmp_path)["wc_acc"] is None
    assert "mixed_tasks is 2, not 5" in refused(capsys, tmp_path, "--method", "iid")


def test_methods_are_listed_with_their_values(capsys):
    assert main(["methods", "--benchmark", "tinyimagenet"]) == 0
    text = capsys.readouterr().out
    assert all(f"\n{name} " in f"\n{text}" for name in METHODS) and "omega=0.25" in text


def test_a_killed_run_continues(tmp_path, capsys):
    script = """
import sys, time
from ocar_repro._run import experiment, training
from ocar_repro.cli import main
training._CHECKPOINT_SECONDS = 0.1
advance = experiment.Experiment.advance
def stalling(self):
    if self.progress.batches == 30:
        time.sleep(0.2)
    if self.progress.batches == 33:
        print(flush=True)
        time.sleep(60)
    advance(self)
experiment.Experiment.advance = stalling
main(sys.argv[1:])
"""
    command = [*COMMAND, "--stop-after-task", "2", "--out", str(tmp_path / "a")]
    with subprocess.Popen(
        [sys.executable, "-c", script, *command], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        try:
            assert "in use" in refused(capsys, tmp_path / "a")
        finally:
            child.kill()
    assert torch.load(tmp_path / "a/checkpoint.pt")["progress"]["batches"] > 30
    assert main(command) == 0
    run(**SHORT, out=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.filterwarnings("ignore:.*not CIFAR-100's")
def test_the_resnet_with_augmentation_resumes_exactly(png_tree, tmp_path):
    settings = {"tasks": 2, "batch_size": 6, "replay_size": 2, "passes": 1}
    options = SHORT | {"benchmark": "cifar100", "data": png_tree, "set": settings}
    run(**options | {"stop_after_task": 1}, out=tmp_path / "a", no_probe=True)
    run(**options, out=tmp_path / "a")
    run(**options, out=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    Image.new("RGB", (32, 32)).save(png_tree / "train/bed/0.png")
    with pytest.raises(FileExistsError, match="its data differs"):
        run(**options, out=tmp_path / "a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "ocr"], "Did you mean ocar"),
        (["--benchmark", "cifar-1000"], "Did you mean cifar100"),
        (["--eval", "evry"], "Did you mean every"),
        (["--set", "refresh_evry=2"], "Did you mean refresh_every"),
        (["--method", "er", "--set", "ema=0.1"], "unknown setting of er 'ema'"),
        (["--set", "lr"], "key=value"),
        (["--set", "lr=0,001"], "a point for decimals"),
        (["--set", "lr=-1"], "greater than 0"),
        (["--set", "lr=nan"], "bad value lr=nan"),
        (["--set", "batch_size=1.5"], "integer"),
        (["--set", "fisher=exct"], "Did you mean exact"),
        (["--set", "tasks=11"], "10 classes cannot fill"),
        (["--set", "validation=0.9999"], "nothing to train on"),
        (["--set", "memory_size=" + "9" * 23], "less than or equal to 20000000"),
        (["--set", "passes=1000000000"], "less than or equal to 10000"),
        (["--set", "lr=" + "[" * 200_000], "over 10,000 characters"),
        (["--set", "lr=" + "[" * 5000], "bad value lr"),
        (["--set", "lr=1", "LR=2"], "lr is set twice"),
        (["--seed", "-1"], "bad value seed"),
        (["--stop-after-task", "6"], "has 5 tasks"),
        (["--device", "cuda:99"], "not available"),
        (["--device", "abacus"], "not available"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert message in refused(capsys, tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


def test_spellings():
    loose = configure(
        "Digits", "OCAR_ACE", "1", "Every", ["LR=1e-3", "refresh-every=2", "fisher=EXACT"]
    )
    exact = {"lr": 0.001, "refresh_every": 2, "fisher": "exact"}
    assert loose == configure("digits", "ocar-ace", 1, "every", exact)
    spelt = [configure("digits", name).method.name for name in ("DER++", "er_ace", "OCAR-DER++")]
    assert spelt == ["derpp", "er-ace", "ocar-derpp"]


@pytest.mark.parametrize("method", ["er", "ocar"])
def test_divergence_keeps_the_last_good_checkpoint(method, tmp_path, capsys, monkeypatch):
    advance = Experiment.advance

    def poisoned(experiment):
        if experiment.progress.batches == 3:
            experiment.learner.setup.model.head.weight.data.fill_(torch.inf)
        advance(experiment)

    monkeypatch.setattr(Experiment, "advance", poisoned)
    monkeypatch.setattr("ocar_repro._run.training._CHECKPOINT_SECONDS", -1)
    assert "non-finite loss at batch 4" in refused(capsys, tmp_path, "--method", method)
    assert torch.load(tmp_path / "checkpoint.pt")["progress"]["batches"] == 3
    assert not (tmp_path / "result.json").exists()


def test_a_finished_folder_is_never_harmed(tmp_path, capsys):
    result = run(**SHORT, out=tmp_path)
    (tmp_path / ".lock").unlink(missing_ok=True)
    before = contents(tmp_path)
    assert run(**SHORT, out=tmp_path) == result
    assert "seed is 0, not 1" in refused(capsys, tmp_path, "--seed", "1")
    assert "method is ocar, not er" in refused(capsys, tmp_path, "--method", "er")
    assert "eval is sparse, not every" in refused(capsys, tmp_path, "--eval", "every")
    assert "already past task 1" in refused(capsys, tmp_path, "--stop-after-task", "1")
    assert "is a file" in refused(capsys, tmp_path / "curve.csv")
    assert contents(tmp_path) == before
    with FileLock(tmp_path / ".lock"):
        assert "in use" in refused(capsys, tmp_path)
    (tmp_path / "checkpoint.pt").unlink()
    assert run(**SHORT, out=tmp_path) == result
    assert "no checkpoint" in refused(capsys, tmp_path)


@pytest.mark.parametrize("damage", ["empty", "cut", "bit", "foreign", "future"])
def test_a_bad_checkpoint_is_named_and_kept(damage, tmp_path, capsys):
    run(**SHORT | {"stop_after_task": 1}, out=tmp_path, no_probe=True)
    path = tmp_path / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage in ("foreign", "future"):
        torch.save({"format": 99} if damage == "future" else {"weights": torch.ones(1)}, path)
    else:
        path.write_bytes(data[: {"empty": 0, "cut": 999, "bit": None}[damage]])
    before = contents(tmp_path)
    expected = {"foreign": "not written by", "future": "upgrade"}.get(damage, "is damaged")
    line = refused(capsys, tmp_path)
    assert expected in line and str(path) in line and contents(tmp_path) == before


def test_load_runs_names_a_damaged_record(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 1, "meth')
    with pytest.raises(ValueError, match=r"result\.json is damaged"):
        load_runs(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load_runs(tmp_path / "absent")


def test_bench_writes_its_timings(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ocar_repro._run.bench.ROUND", 1)
    out = tmp_path / "bench.json"
    assert main(["bench", "--classes", "2", "--rounds", "1", "--out", str(out)]) == 0
    names = [row["name"] for row in json.loads(out.read_text())["timings"]]
    printed = capsys.readouterr().out
    assert len(names) == 7 and all(name in printed for name in names)


def test_a_report_is_utf8_whatever_the_console_s_encoding(request, tmp_path, monkeypatch):
    with (tmp_path / "printed").open("w", encoding="cp1252") as console:
        monkeypatch.setattr(sys, "stdout", console)
        records = request.config.rootpath / "results/runs/cifar100/agem"
        assert main(["report", str(records), "--out", str(tmp_path)]) == 0
        assert console.encoding == "cp1252"
    assert "WC-Acc ≤" in (tmp_path / "printed").read_text("utf-8")


@pytest.mark.parametrize("kept", [0, 20, -1, -3, -18])
def test_a_curve_that_was_cut_short_is_rebuilt_or_named(kept, tmp_path, capsys):
    options, path = SHORT | {"method": "er", "no_probe": True}, tmp_path / "curve.csv"
    run(**options, out=tmp_path)
    whole = path.read_bytes()
    path.write_bytes(whole[:kept] if kept != -18 else b"".join(whole.splitlines(True)[:-1]))
    cut = path.read_bytes()
    with pytest.raises(ValueError, match=r"curve\.csv is cut short"):
        plots.plot_accuracy(load_runs(tmp_path))
    run(**options, out=tmp_path)
    assert path.read_bytes() == whole
    path.write_bytes(cut)
    (tmp_path / "checkpoint.pt").unlink()
    line = refused(capsys, tmp_path, "--method=er", "--stop-after-task=2", "--no-probe")
    assert "curve.csv is missing or cut short" in line


def test_a_record_nested_absurdly_is_named_and_a_foreign_one_left_out(tmp_path):
    (tmp_path / "result.json").write_text("[" * 200_000)
    with pytest.raises(ValueError, match=r"result\.json is damaged"):
        load_runs(tmp_path)
    (tmp_path / "result.json").write_text('{"format": "coco"}')
    with pytest.warns(UserWarning, match="not written by ocar_repro"):
        assert load_runs(tmp_path).empty


@pytest.mark.parametrize("option", ["--jobs", "--fleet", "--threads", "--stop-after-task"])
def test_an_absurd_count_gets_one_line_with_its_limit(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "--methods", "er", "--out", "unused", option, "999999999"])
    (line,) = capsys.readouterr().err.splitlines()
    assert option in line and "from 1 to " in line


@pytest.mark.parametrize("method", ["ocar", "ocar-max"])
def test_a_benchmark_s_learner_is_mid_stream_and_can_go_on(method):
    learner = mid_stream(method, 5, cpu := torch.device("cpu"), memory_size=20, passes=1)
    assert learner.observe(*noise(10, 5, cpu)).isfinite() and len(learner.setup.memory) == 20
