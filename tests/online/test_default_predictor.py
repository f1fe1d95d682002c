"""The default predictor: it is never stale, can be believed, and holds no samples."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from ocar_repro import OnlineLearner

pytestmark = pytest.mark.usefixtures("one_thread")


def learnt(x, y, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))
    learner = OnlineLearner(model, **settings)
    learner.observe(x, y)
    return learner


def noisy(count, seed, shift=0.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 6))
    return x, (1.5 * x[:, 0] + shift + random.logistic(size=count) > 0).astype(int)


@pytest.mark.parametrize("steady", [True, False])
def test_every_batch_changes_the_predictions_and_predicting_does_not(steady):
    x, y = noisy(700, 0)
    learner = learnt(x[:600], y[:600], steady=steady)
    for rows in np.arange(600, 700).reshape(-1, 10):
        before = learner.predict_proba(x[:5])
        assert (learner.predict_proba(x[:5]) == before).all()
        learner.observe(x[rows], y[rows])
        assert (learner.predict_proba(x[:5]) != before).all()


@pytest.mark.parametrize("shift", [0, -3])  # as many of each, and one in ten
def test_the_log_loss_is_near_that_of_the_true_model(shift):
    (x, y), (x_test, y_test) = noisy(2500, 1, shift), noisy(4000, 2, shift)
    learner = learnt(x, y)
    ours = learner.predict_proba(x_test)[:, learner.classes.index(1)]
    peer = LogisticRegression().fit(x, y).predict_proba(x_test)
    assert log_loss(y_test, ours) < 1.1 * log_loss(y_test, peer)


@pytest.mark.parametrize("in_turn", [False, True])
def test_labels_that_came_once_are_hardly_ever_predicted(in_turn):
    x, y = noisy(1200, 3)
    if in_turn:  # two more classes follow the first two
        x[600:, 1] += 6
        y[600:] += 2
    y[[50, 300, 700, 1000]] = [11, 12, 13, 14]
    guesses = learnt(x, y, likelihood="categorical").predict(x + noisy(1200, 4)[0] / 2)
    assert (guesses > 10).mean() < 0.01


def test_an_export_does_not_grow_with_the_samples(tmp_path):
    sizes = []
    for count in (40, 400):
        learnt(*noisy(count, 5)).export(tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
        held = {**program.constants, **program.state_dict}.values()
        sizes.append(sorted(tensor.numel() for tensor in held))
    assert sizes[0] == sizes[1]


def test_a_batch_s_arithmetic_grows_slowly_with_the_classes():
    def flops(classes):
        y = np.arange(6 * classes + 300) % classes
        x = np.random.default_rng(0).normal(size=(len(y), 6))
        learner = learnt(x, y, likelihood="categorical", passes=1)
        with FlopCounterMode(display=False) as counter:
            learner.observe(x[:10], y[:10])
        return counter.get_total_flops()

    assert flops(100) < 3 * flops(10)


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 1))


@pytest.mark.parametrize(("gain", "kinds"), [(1, ["patches"]), (3, ["patches", "first"])])
def test_images_get_patches_and_a_network_that_may_be_trained_its_features_too(
    gain, kinds, tmp_path
):
    model = convolutional()
    model[0].weight.data *= gain
    x = torch.randint(256, (50, 1, 8, 8), dtype=torch.uint8)
    learner = OnlineLearner(model, filters=10, augment=True)
    learner.observe(x, torch.arange(50) % 3)
    learner.save(tmp_path / "learner.pt")
    twin = OnlineLearner.load(tmp_path / "learner.pt", convolutional())
    assert list(twin._trainer.learner._predictor.ridges) == kinds
    assert torch.equal(twin.predict_proba(x), learner.predict_proba(x))
    assert_close(learner.export()(x).softmax(1), learner.predict_proba(x), atol=1e-4, rtol=0)
