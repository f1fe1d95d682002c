"""What a run is made of: its folder, its stream, its sizes, its machine and its timings."""

import pytest
import torch

from ocar_repro import load_runs
from ocar_repro._benchmarks.datasets import Dataset, load_digits
from ocar_repro._build.config import configure
from ocar_repro._run import bench, machine
from ocar_repro._run.records import RunFolder
from ocar_repro._run.sizes import require_room
from ocar_repro._run.stream import settle

CPU = torch.device("cpu")


def test_a_folder_belongs_to_one_process_and_one_configuration(tmp_path):
    ours = RunFolder(tmp_path, {"config": {"lr": 0.1}, "data": {}})
    other = RunFolder(tmp_path, {"config": {"lr": 0.2}, "data": {}})
    with ours.claimed():
        ours.save_checkpoint({}, {"batches": 7})
        with pytest.raises(BlockingIOError, match="in use"), other.claimed():
            pass
    assert ours.checkpoint()["progress"]["batches"] == 7
    with pytest.raises(FileExistsError, match=r"lr is 0\.1, not 0\.2"):
        other.checkpoint()
    assert load_runs(tmp_path).empty


def test_knowledge_about_tasks_is_the_mean_of_the_stream():
    config = configure("Digits", "OCAR_ACE", settings=["LR=1e-3", "tasks=4"])
    config, stream = settle(config, load_digits(), stop=None)
    assert config.hyperparameters["classes_per_task"] == 10 / 4
    assert len(stream) == 4


def test_a_step_that_cannot_fit_is_refused_before_anything_is_allocated():
    images = torch.zeros(1, dtype=torch.uint8).expand(1000, 2048, 2048, 3)
    huge = Dataset(images, torch.zeros(1000), images, torch.zeros(1000), ["a"])
    config = configure("folder", "er", settings={"batch_size": 1000})
    with pytest.raises(ValueError, match="or image_size"):
        require_room(config, huge, CPU, is_our_network=True)


def test_threads_are_limited_and_put_back():
    with machine.computing(threads=2):
        with machine.computing(threads=1):
            assert machine.hardware(CPU)["threads"] == 1
        assert machine.hardware(CPU)["threads"] == 2


def test_a_ratio_to_er_does_not_notice_that_the_machine_slowed():
    rows = [(0, "ER", 0.1), (0, "OCAR", 0.15), (1, "ER", 0.3), (1, "OCAR", 0.45)]
    timings = [{"classes": 5, "round": r, "name": n, "seconds": s} for r, n, s in rows]
    assert bench.summarise(timings).loc[(5, "OCAR")].round(6).tolist() == [300, 1.5, 1.5, 1.5]
