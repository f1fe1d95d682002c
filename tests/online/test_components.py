"""The pieces of `OnlineLearner`: labels, the queue of samples, the export and the checks."""

import inspect

import pytest
import torch
from torch import nn

from ocar_repro import OnlineLearner, Replay, check_method
from ocar_repro._online.batching import SampleQueue
from ocar_repro._online.labels import Labels

pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_docstring_s_example_gives_what_it_says():
    example = inspect.getdoc(OnlineLearner).split("```")[1].removeprefix("python")
    *statements, last = example.strip().splitlines()
    names = {"OnlineLearner": OnlineLearner, "nn": nn, "torch": torch}
    exec("\n".join(statements), names)
    assert ", ".join(eval(last, names)) == last.partition("# ")[2]


def test_a_head_of_one_output_grows_and_the_labels_come_back_as_given():
    model = nn.Linear(3, 1)
    learner = OnlineLearner(model)
    names = ["ash", "birch", "cedar"]
    for place, name in enumerate(names):
        learner.observe(torch.randn(100, 3) + 5 * torch.eye(3)[place], [name] * 100)
    assert learner.predict(5 * torch.eye(3)).tolist() == learner.classes == names
    assert model.out_features == 3
    assert str(learner.schema) == "Schema(float32 samples of shape (3,))"


def test_encoding_labels_matches_them_by_text_and_changes_nothing():
    labels = Labels({0: 7})
    indices, new = labels.encode([7.0, "3", 3])
    assert indices.tolist() == [0, 1, 1] and new == {1: 3} and labels.by_index == {0: 7}
    with pytest.raises(ValueError, match="mix names and numbers"):
        labels.encode(["cat"])


def sizes_taken(queue, count, smallest=1, gathers=False):
    batches = queue.add((torch.zeros(count, 2), torch.zeros(count)), 10, smallest, gathers)
    return [len(inputs) for inputs, _ in batches]


def test_a_large_batch_is_cut_evenly_and_a_single_sample_waits_for_batchnorm():
    queue = SampleQueue()
    assert sizes_taken(queue, 25) == [9, 8, 8]
    assert [sizes_taken(queue, 1, smallest=2) for _ in range(3)] == [[], [2], []]


@pytest.mark.parametrize(("steps", "size"), [(0, 1), (6, 3), (1000, 20)])
def test_single_samples_gather_into_larger_batches_the_older_the_last_class_is(steps, size):
    queue = SampleQueue(steps_since_new_class=steps)
    taken = [sizes_taken(queue, 1, gathers=True) for _ in range(size)]
    assert taken == [[]] * (size - 1) + [[size]]


def test_the_export_is_the_predictor_and_not_the_trained_network():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    x = torch.randn(90, 4)
    learner = OnlineLearner(model, "er-plus", classes=[0, 1, 2])
    learner.observe(x, x[:, :3].argmax(1))
    torch.testing.assert_close(learner.export()(x).softmax(1), learner.predict_proba(x))
    assert not torch.allclose(model(x).softmax(1), learner.predict_proba(x), atol=0.1)


def test_check_method_passes_er_and_catches_a_rate_that_is_not_saved():
    class Slowing(Replay):
        def observe(self, inputs, labels):
            self.lr *= 0.9
            return super().observe(inputs, labels)

    check_method("er")
    with pytest.raises(AssertionError, match="resuming changes"):
        check_method(lambda setup: Slowing(setup, 0.1))
