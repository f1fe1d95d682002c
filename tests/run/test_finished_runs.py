"""What a run leaves: a predictor, a learner that goes on, and the figures that a paper needs."""

import csv
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import recall_score
from stored import write_144b358 as write
from torch.testing import assert_close

from ocar_repro import OnlineLearner, load_runs, run
from ocar_repro._benchmarks.datasets import load_digits
from ocar_repro._report.ablation import ablations
from ocar_repro._report.summary import summarise
from ocar_repro._sweep import grid
from ocar_repro.cli import main

pytestmark = pytest.mark.usefixtures("one_thread")
ROOT = Path(__file__).parents[2]
QUICK = {"quiet": True, "no_probe": True, "eval": "tasks"}


def digits(method="er", **options):
    options["set"] = {"passes": 1} | options.get("set", {})
    return run(benchmark="digits", method=method, **QUICK | options)


def rows_of(output):
    return list(csv.DictReader(io.StringIO(output)))


@pytest.mark.parametrize("method", ["er", "er-plus", "ocar-auto", "ranpac"])
def test_the_loaded_learner_is_the_predictor_that_was_scored(method, tmp_path):
    result, data = digits(method, out=tmp_path, stop_after_task=3), load_digits()
    learner = OnlineLearner.load(tmp_path)
    assert learner.classes == list(map(int, result["head_classes"]))
    seen = sorted(learner.classes)
    recalls = recall_score(
        data.test_labels, learner.predict(data.test_inputs), labels=seen, average=None
    )
    by_class = dict(zip(map(str, seen), 100 * recalls, strict=True))
    assert result["class_accuracy"] == pytest.approx(by_class, abs=1e-3)
    inverted = 255 - data.train_inputs[:100]
    learner.observe(inverted, [77] * 100)
    learner.save(tmp_path / "more.pt")
    assert (OnlineLearner.load(tmp_path / "more.pt").predict(inverted) == 77).float().mean() > 0.8
    with pytest.raises(FileExistsError, match="holds a run's checkpoint"):
        learner.save(tmp_path / "checkpoint.pt")


def test_a_run_of_the_release_predicts_and_goes_on(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/stored/144b358.zip") as archive:
        archive.extractall(tmp_path)
    result = json.loads((tmp_path / "ocar-plus/result.json").read_text())
    learner = OnlineLearner.load(tmp_path / "ocar-plus", write.network(2))
    assert list(map(str, learner.classes)) == result["head_classes"]
    generator, y = torch.Generator().manual_seed(0), torch.arange(40) % 4
    x = (torch.randint(128, (4, 1, 4, 4), generator=generator)[y] + 64).byte()  # its classes' means
    known = torch.isin(y, torch.tensor(learner.classes))
    assert (learner.predict(x[known]) == y[known]).all()
    learner.observe(x, y)
    assert set(learner.classes) == set(y.tolist())


def test_predict_and_export_from_the_command_line(png_tree, tmp_path, capsys):
    for split in ("train", "test"):
        (png_tree / split / "apple").rename(png_tree / split / '=1+1, "apple"')
    out, photos = tmp_path / "run", png_tree / "test"
    result = run(benchmark="folder", method="er-plus", data=png_tree, out=out, **QUICK)
    assert main(["predict", str(out), str(photos)]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert [row["path"] for row in rows] == sorted(map(str, photos.rglob("*.png")))
    hits = [Path(row["path"]).parent.name == row["label"].removeprefix("'") for row in rows]
    assert 100 * np.mean(hits) == pytest.approx(result["acc"]) and result["acc"] > 50
    assert not any(row["label"].startswith("=") for row in rows)

    file = tmp_path / "model.pt2"
    assert main(["export", str(out), str(file)]) == 0
    images = torch.tensor(np.stack([Image.open(row["path"]) for row in rows])).permute(0, 3, 1, 2)
    confidence = torch.export.load(file).module()(images).softmax(1).amax(1)
    expected = torch.tensor([float(row["confidence"]) for row in rows])
    assert_close(confidence, expected, atol=2e-3, rtol=0)

    capsys.readouterr()
    (photos / "torn.jpg").write_bytes(b"no picture")
    assert main(["predict", str(out), str(photos)]) == 1
    output = capsys.readouterr()
    assert len(rows_of(output.out)) == len(rows) and "torn.jpg" in output.err
    for arguments, cause in [((out, "absent"), "no file or folder"), ((photos, photos), "a run's")]:
        assert main(["predict", *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err


def test_forgetting_and_transfer_are_in_new_and_earlier_records(tmp_path):
    result = digits(out=tmp_path / "new", set={"tasks": 3, "memory_size": 4})
    (a,), (b, c), (d, e, _) = result["test_accuracy"]
    assert result["forgetting"] == pytest.approx((max(a, b) - d + c - e) / 2)
    assert result["backward_transfer"] == pytest.approx((d - a + e - c) / 2)
    assert result["forgetting"] > 5
    assert digits(stop_after_task=1)["forgetting"] is digits("iid")["forgetting"] is None
    shutil.copytree(ROOT / "results/runs/cifar100/agem/seed0", tmp_path / "earlier")
    runs = load_runs(tmp_path)
    assert (
        runs["forgetting"].notna().all() and runs["class_accuracy"][1] == result["class_accuracy"]
    )


def test_the_callback_and_tensorboard_get_every_evaluation_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    heard, options = [], {"out": tmp_path, "eval": "sparse", "tensorboard": True}

    def fail_once(evaluation):
        if evaluation["batch"] > 30:
            raise OSError("the user's own")

    with pytest.raises(OSError, match="user's own"):
        digits(stop_after_task=2, on_evaluation=fail_once, **options)
    result = digits(stop_after_task=2, on_evaluation=heard.append, **options)
    tests = [each["task_accuracy"] for each in heard if each["split"] == "test"]
    assert tests == result["test_accuracy"]
    curve = np.loadtxt(tmp_path / "curve.csv", delimiter=",", skiprows=1)
    validations = [each for each in heard if each["split"] == "validation"]
    assert [a for each in validations for a in each["task_accuracy"]] == curve[:, 3].tolist()
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("accuracy/validation")
    assert [event.step for event in logged] == [each["batch"] for each in validations]
    assert [e.value for e in logged] == pytest.approx([each["accuracy"] for each in validations])


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"lr": 0.1, "momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.1, 0.9)),
        ({"lr": 0.1, "weight_decay": 0.5}, lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.5)),
        ({"optimizer": "adam"}, lambda p: torch.optim.Adam(p)),
    ],
)
def test_the_optimiser_is_that_of_a_plain_loop(settings, make):
    x, y = torch.randn(8, 3), torch.arange(8) % 2
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    OnlineLearner(ours, "er", passes=5, standardise=False, **settings).observe(x, y)
    optimiser = make(theirs.parameters())
    for _ in range(5):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(theirs(x), y).backward()
        optimiser.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_an_optimiser_resumes_exactly_and_belongs_to_the_run(tmp_path):
    options = {"set": {"momentum": 0.5, "lr": 0.05}}
    digits(out=tmp_path, stop_after_task=1, **options)
    resumed, whole = digits(out=tmp_path, **options), digits(**options)
    assert resumed["test_accuracy"] == whole["test_accuracy"]
    with pytest.raises(FileExistsError, match=r"momentum is 0\.5, not 0"):
        digits(out=tmp_path, set={"lr": 0.05})
    with pytest.raises(ValueError, match="ocm has an update of its own"):
        digits("ocm", set={"momentum": 0.9})


def test_a_sweep_over_values_ends_in_a_plot(tmp_path):
    varied = ["memory_size=10,50", "ema=0.1,0.5"]
    options = {"set": ["passes=1"], "stop_after_task": 2, "no_probe": True, "out": tmp_path}
    options |= {"benchmark": "digits", "methods": ["er", "ocar"], "seeds": [0]}
    jobs = grid.plan(vary=varied, **options)
    assert len(jobs) == len({job.file_in(tmp_path, "log") for job in jobs}) == 2 + 4
    assert [main([*job.arguments, "--quiet"]) for job in jobs] == [0] * 6
    assert all(job.is_finished for job in grid.plan(vary=varied, **options))
    found = {each.setting: each.lines for each in ablations(summarise(tmp_path))}
    assert set(found["memory_size"]) == {"er", "ocar (ema=0.1)", "ocar (ema=0.5)"}
    size, row = min(found["memory_size"]["er"], key=lambda point: point[0])
    record = json.loads((tmp_path / "er-memory_size=10/seed0/result.json").read_text())
    assert (size, row.by_seed("Acc")[0]) == (10, record["acc"])
    assert main(["report", str(tmp_path)]) == 0
    drawn = sorted(path.name for path in (tmp_path / "report").glob("ablation*.png"))
    assert drawn == ["ablation1-ema.png", "ablation2-memory_size.png"]
    for bad, cause in [("lr=", "no values"), ("lr=1,x", "bad value"), ("passes=1,2", "set twice")]:
        with pytest.raises(ValueError, match=cause):
            grid.plan(vary=[bad], **options)


def test_a_user_s_method_stands_among_the_published_rows_and_ours(tmp_path, capsys):
    record = json.loads((ROOT / "results/runs/cifar100/er/seed0/result.json").read_text())
    record["config"] |= {"method": "mine.py:mine", "method_code": "0"}
    (tmp_path / "result.json").write_text(
        json.dumps(record | {"method": "mine.py:mine", "acc": 99})
    )
    assert main(["report", str(tmp_path)]) == 0
    table = capsys.readouterr().out.split("among the published")[1].split("\n\n")[0]
    first, *others = (line.split()[:4] for line in table.splitlines()[2:])
    assert first == ["mine.py:mine", "your", "runs", "1"]
    assert ["ocar", "published", "5", "34.9"] in others
    assert ["ocar-plus", "ocar_repro"] in [line[:2] for line in others]
