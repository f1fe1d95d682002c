"""A single run: its path to the learner, and how it ends on a signal or an error."""

import inspect
import signal
from pathlib import Path

import pytest
import torch

import ocar_repro
from ocar_repro import Replay, run
from ocar_repro._gpu.fleet import DeviceFailure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder
from ocar_repro.cli import main

OPTIONS = {"benchmark": "digits", "method": "er", "device": "cpu", "threads": 1, "quiet": True}


def before_batch_3(monkeypatch, action):
    advance = Experiment.advance

    def patched(experiment):
        if experiment.progress.batches == 2:
            action(experiment)
        advance(experiment)

    monkeypatch.setattr(Experiment, "advance", patched)


def saved_batches(folder):
    return torch.load(folder / "checkpoint.pt")["progress"]["batches"]


def test_few_frames_lie_between_the_command_line_and_the_learner(tmp_path, monkeypatch):
    package = Path(ocar_repro.__file__).parent
    frames = []

    def observe(*_):
        for caller in reversed(inspect.stack(0)):
            if Path(caller.filename).is_relative_to(package):
                frames.append(caller.frame.f_code.co_qualname)
        raise ocar_repro.UsageError("that is far enough")

    monkeypatch.setattr(Replay, "observe", observe)
    assert main(["run", "--benchmark", "digits", "--method", "er", "--out", str(tmp_path)]) == 1
    below = ["run", "run_alone", "train", "TrainingLoop.advance", "Trainer.observe"]
    assert frames[-5:] == below
    assert frames[0] == "main" and len(frames) <= 7  # the command may have a frame of its own


def test_a_run_that_stops_after_two_tasks_goes_on_as_an_unbroken_one(tmp_path):
    options = OPTIONS | {"method": "ocar", "set": {"passes": 1}}
    whole = run(**options, out=tmp_path / "whole")
    assert run(**options, out=tmp_path / "halves", stop_after_task=2)["tasks"] == 2
    assert run(**options, out=tmp_path / "halves")["probed_acc"] == whole["probed_acc"]
    curves = [(tmp_path / name / "curve.csv").read_text() for name in ("whole", "halves")]
    assert curves[0] == curves[1]


def test_a_signal_is_reported_before_an_error_in_the_same_batch(tmp_path, monkeypatch):
    def fail(_):
        signal.raise_signal(signal.SIGTERM)
        raise ValueError("in the middle of a batch")

    before_batch_3(monkeypatch, fail)
    with pytest.raises(SystemExit, match="143"):
        run(**OPTIONS, out=tmp_path)
    assert saved_batches(tmp_path) == 0


def test_a_checkpoint_that_fails_on_a_signal_is_reported(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("the disk is full")

    def stop(_):
        monkeypatch.setattr(RunFolder, "save_checkpoint", full)
        signal.raise_signal(signal.SIGTERM)

    before_batch_3(monkeypatch, stop)
    with pytest.raises(OSError, match="disk is full"):
        run(**OPTIONS, out=tmp_path)


def test_a_signal_does_not_save_weights_that_diverged(tmp_path, monkeypatch):
    def stop(experiment):
        monkeypatch.setattr(experiment.trainer, "has_finite_weights", lambda: torch.tensor(False))
        signal.raise_signal(signal.SIGTERM)

    before_batch_3(monkeypatch, stop)
    with pytest.raises(SystemExit, match="143"):
        run(**OPTIONS, out=tmp_path)
    assert saved_batches(tmp_path) == 0


@pytest.mark.gpu
def test_on_a_gpu_a_run_has_its_own_stream_and_settings_and_notices_a_broken_device(monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fail(_):
        assert torch.backends.cudnn.deterministic
        assert torch.cuda.current_stream().stream_id != ours
        monkeypatch.setattr(torch.cuda, "synchronize", broken)
        seen.append(True)
        broken()

    ours = torch.cuda.current_stream().stream_id
    seen = []
    before_batch_3(monkeypatch, fail)
    with pytest.raises(DeviceFailure, match="illegal memory access"):
        run(**OPTIONS | {"device": "cuda"})
    assert seen and torch.cuda.current_stream().stream_id == ours
