"""Learners of earlier releases keep the scaling that they were trained with."""

import zipfile
from pathlib import Path

import pytest
import torch
from stored import write_34afe33 as second
from stored import write_d455b8f as third
from torch.testing import assert_close

from ocar_repro import OnlineLearner


@pytest.fixture
def stored(tmp_path):
    for release in ("34afe33", "d455b8f"):
        with zipfile.ZipFile(Path(__file__).with_name(f"{release}.zip")) as archive:
            archive.extractall(tmp_path / release)
    return tmp_path


def learnt_and_reloaded(path, x, y):
    learner = OnlineLearner.load(path, second.network(), device="cpu")
    learner.observe(x[120:], y[120:])
    learner.save(path)
    return OnlineLearner.load(path, second.network(), device="cpu")


def test_features_keep_their_units_and_limits_through_more_learning_and_a_new_file(stored):
    path = stored / "d455b8f/scaled learner.pt"
    old = torch.load(path)["blueprint"]["scaler"]
    x, y = third.table("scaled")
    learner = learnt_and_reloaded(path, x, y)
    queries = torch.cat([x, 100 * x])
    expected = ((queries - old["centre"]) / old["scale"]).clamp(-old["limit"], old["limit"])
    assert_close(learner._trainer.setup.views.plain(queries), expected)
    assert (learner.predict(x) == y).float().mean() > 0.75


def test_targets_keep_their_units_and_features_stay_raw(stored):
    path = stored / "34afe33/ocar-auto regression learner.pt"
    old = torch.load(path)["learner"]
    x, y = second.samples("regression")
    learner = learnt_and_reloaded(path, x, y)
    units = learner._trainer.learner_state()["target_scaler"]
    assert_close(units["centre"], old["mean"])
    assert_close(units["scale"].square(), old["squares"] / old["samples"])
    assert torch.equal(learner._trainer.setup.views.plain(x), x)
    assert (learner.predict(x) - y).abs().mean() < y.std() / 5


def test_a_regressor_saved_before_its_fifth_target_predicts_their_median(stored):
    saved = torch.load(path := stored / "34afe33/ocar-auto regression learner.pt")
    first = torch.tensor([[0.1, 0.2, 0.3], [90, 120, 100]]).double()[..., None]
    saved["learner"] |= {"samples": 0, "first": first}
    torch.save(saved, path)
    learner = OnlineLearner.load(path, second.network())
    assert learner.predict(torch.zeros(1, 4)).item() == 100
