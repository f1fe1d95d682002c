"""The path of a batch through `Replay`, and what a subclass may replace on it."""

import traceback

import pytest
import torch

from ocar_repro import KFAC, Replay, replay_loss
from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure

X = torch.eye(4)
LABELS = torch.arange(4)


def build(method, **settings):
    config = configure("tensors", method, settings=settings)
    return build_learner(config, (4,), 4, torch.device("cpu"), dtype=torch.float32)


@pytest.mark.parametrize("method", ["ocar", "ocar-max"])
def test_a_batch_reaches_kfac_in_six_frames(method, monkeypatch):
    stacks = []
    monkeypatch.setattr(KFAC, "precondition", lambda _: stacks.append(traceback.extract_stack()))
    build(method).observe(X, LABELS)
    names = [frame.name for frame in stacks[0][:-1]]
    assert names[names.index("observe") :] == [
        "observe",
        "learn_batch",
        "_passes",
        "compute_gradients",
        "backward_pass",
        "precondition",
    ]


def test_a_subclass_s_run_on_device_gets_the_passes_without_a_graph():
    class Doubled(Replay):
        def run_on_device(self, step, *arguments):
            return 2 * super().run_on_device(step, *arguments)

    plain = build(lambda setup: Replay(setup, 0.1))
    doubled = build(lambda setup: Doubled(setup, 0.1))
    assert doubled.observe(X, LABELS) == 2 * plain.observe(X, LABELS)


def test_a_subclass_s_predict_is_the_one_that_is_scored():
    class Shifted(Replay):
        def predict(self, images):
            return super().predict(images) + 100

    learner = build(lambda setup: Shifted(setup, 0.1))
    learner.observe(X, LABELS)
    assert (learner.predict_on_device(X) >= 100).all()


def test_a_subclass_with_its_own_update_refuses_an_optimiser():
    class Still(Replay):
        def update_weights(self):
            self.setup.model.zero_grad()

    assert build(lambda setup: Replay(setup, 0.1), optimizer="adam").uses_optimiser()
    with pytest.raises(ValueError, match="has an update of its own"):
        build(lambda setup: Still(setup, 0.1), optimizer="adam")


def test_a_subclass_with_its_own_state_dict_is_not_watched():
    class Counting(Replay):
        def state_dict(self):
            return super().state_dict() | {"lr": self.lr}

    assert "lr" in build(lambda setup: Replay(setup, 0.1)).unsaved_state()
    assert build(lambda setup: Counting(setup, 0.1)).unsaved_state() == {}


def test_a_loss_that_is_passed_takes_the_place_of_a_subclass_s():
    class Doubled(Replay):
        def loss(self, step):
            return 2 * replay_loss(step)

    plain = build(lambda setup: Replay(setup, 0.1), passes=1)
    own = build(lambda setup: Doubled(setup, 0.1), passes=1)
    passed = build(lambda setup: Doubled(setup, 0.1, lambda s: 4 * replay_loss(s)), passes=1)
    loss = plain.observe(X, LABELS)
    assert own.observe(X, LABELS) == 2 * loss and passed.observe(X, LABELS) == 4 * loss
