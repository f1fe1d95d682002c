"""A user's choice of what the replay buffer keeps."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ocar_repro import (
    Fitted,
    Memory,
    OnlineLearner,
    Part,
    Replay,
    UsageError,
    check_method,
    method,
)

CPU = torch.device("cpu")


class Fifo(Part):
    saved = ("samples",)
    samples = 0

    def __call__(self, memory, inputs, labels):
        self.samples += len(labels)
        return torch.arange(self.samples - len(labels), self.samples) % memory.size


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([-1, 0, 1, 2, 4999]), min_size=1, max_size=5), max_size=4))
def test_the_buffer_holds_what_a_dict_would(batches):
    memory, expected, count = Memory(5000, (), CPU, torch.Generator(), torch.long), {}, 0
    for slots in batches:
        samples = torch.arange(count, count := count + len(slots))
        memory.place(samples, -samples, slots)
        expected |= {s: int(x) for s, x in zip(slots, samples, strict=True) if s >= 0}
    restored = Memory(5000, (), CPU, torch.Generator(), torch.long)
    restored.load_state_dict(memory.state_dict())
    inputs, labels = restored.read(restored.filled())
    assert dict(zip(restored.filled().tolist(), inputs.tolist(), strict=True)) == expected
    assert torch.equal(labels, -inputs)


@pytest.mark.parametrize("slots", [[0], [0.0, 1.0], [True, False], [0, 3], [0, -2]])
def test_bad_slots_are_refused_and_change_nothing(slots):
    memory = Memory(3, (), CPU, torch.Generator())
    with pytest.raises(UsageError, match="buffer policy"):
        memory.place(torch.ones(2).byte(), torch.zeros(2).long(), slots)
    assert len(memory) == 0


def test_stored_logits_follow_the_policy():
    def frozen(setup):
        return Replay(setup, 0.0, store_logits=True, buffer_policy=Fifo())

    model = nn.Linear(3, 2)
    learner = OnlineLearner(model, frozen, memory_size=7, standardise=False)
    learner.observe(x := torch.randn(40, 3), torch.arange(40) % 2)
    replay = learner._trainer.learner
    latest = x[-7:].roll(40 % 7, 0)
    torch.testing.assert_close(replay.setup.memory.images, latest)
    torch.testing.assert_close(replay._stored_logits, model(latest))


def test_regression_targets_follow_the_policy():
    @method(regression={})
    def latest(setup):
        return Replay(setup, 0.01, buffer_policy=Fifo())

    learner = OnlineLearner(nn.Linear(1, 1), latest, memory_size=7)
    learner.observe(x := torch.randn(300, 1), 2 * x[:, 0])
    replay = learner._trainer.learner
    stored = replay._targets.targets.float()
    torch.testing.assert_close(stored.flatten(), 2 * replay.setup.memory.images.flatten())


class Overwriting(Replay):
    def store_batch(self, images, labels):
        if len(self.setup.memory) < 8:
            return super().store_batch(images, labels)
        self.setup.memory.images[:8] = images


class Unmarked(Memory):
    def offer(self, images, labels, classes):
        self.images[:8] = images
        return torch.arange(8), torch.arange(8)


class Unsaved:
    samples = 0
    __call__ = Fifo.__call__


def unmarked(setup):
    memory = Unmarked(20, setup.memory.images.shape[1:], CPU, setup.generator("own"))
    return Replay(replace(setup, memory=memory), 0.1)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda setup: Overwriting(setup, 0.1, store_logits=True), "are not told"),
        (lambda setup: Overwriting(setup, 0.1, predictor=Fitted(setup)), "are not told"),
        (unmarked, "never be replayed"),
        (lambda setup: Replay(setup, 0.1, buffer_policy=Unsaved()), "saved|resuming"),
    ],
)
def test_check_method_fails_a_policy_that_breaks_the_parts(build, cause):
    with pytest.raises((AssertionError, UsageError), match=cause):
        check_method(build, passes=1)


@pytest.mark.parametrize(
    "build",
    [
        lambda s: Replay(s, 0.1, store_logits=True, predictor=Fitted(s), buffer_policy=Fifo()),
        lambda setup: Overwriting(setup, 0.1),  # where nothing follows the slots
    ],
)
def test_check_method_passes_a_sound_one(build):
    check_method(build, passes=1)
