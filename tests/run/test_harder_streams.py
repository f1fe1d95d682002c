"""Label noise, class imbalance and late labels, as a learner meets them in a run."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocar_repro import OnlineLearner, UsageError, run
from ocar_repro._benchmarks.harder import imbalanced
from ocar_repro._benchmarks.streams import Task
from ocar_repro._report.summary import summarise

QUICK = {"quiet": True, "no_probe": True, "threads": 1, "device": "cpu"}
LABELS = torch.arange(1500) % 6
DATA = torch.stack([LABELS, torch.arange(1500)], 1).float(), LABELS


class Oracle:
    """It reads the true class from the input, and notes what it is taught."""

    def __init__(self):
        self.batches = []

    def observe(self, inputs, labels):
        self.batches.append((inputs[:, 1].long(), labels))

    def predict(self, inputs):
        return inputs[:, 0].long()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def taught(stop=None, **changes):
    made = []

    def oracle(setup):
        made.append(Oracle())
        return made[-1]

    options = {"data": DATA, "set": {"tasks": 2} | changes, "eval": "every"}
    result = run(method=oracle, stop_after_task=stop, **options, **QUICK)
    rows, labels = (torch.cat(parts) for parts in zip(*made[-1].batches, strict=True))
    return result, rows, labels


def test_noise_reaches_the_learner_and_never_the_scores():
    _, clean, _ = taught()
    result, rows, labels = taught(label_noise=0.4)
    assert torch.equal(rows, clean)
    assert (labels != LABELS[rows]).float().mean() == pytest.approx(0.4, abs=0.002)
    assert result["acc"] == result["aaa"] == 100
    first = len(rows) // 2
    assert set(labels[:first].tolist()) == set(LABELS[rows[:first]].tolist())
    assert torch.equal(taught(stop=1, label_noise=0.4)[2], labels[:first])


def test_imbalance_is_the_ratio_of_the_largest_class_to_the_smallest():
    result, _, labels = taught(imbalance=8)
    sizes = labels.bincount()
    assert sizes.min() == round(int(sizes.max()) / 8) and len(sizes.unique()) == 6
    assert result["acc"] == 100


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(1, 1000), st.integers(0, 9))
def test_imbalance_keeps_every_class_and_the_order_of_the_samples(sizes, ratio, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = torch.arange(len(labels))
    (task,) = imbalanced([Task([], rows.split(4), rows[:0], rows[:0])], labels, ratio, 4, seed)
    kept = torch.cat(task.batches)
    counts = labels[kept].bincount()
    assert (kept.diff() > 0).all() and len(counts) == len(sizes)
    assert counts.min() >= 1 and counts.max() == max(sizes)


def test_late_labels_shift_the_learning_and_not_the_evaluation():
    _, prompt, _ = taught()
    result, rows, _ = taught(label_delay=7)
    assert torch.equal(rows, prompt[:-70])
    assert result["aaa"] == pytest.approx(100 * (1 - 7 / (len(prompt) / 10)))


@pytest.mark.parametrize("method", ["er", "patch-ridge"])
def test_a_harder_stream_resumes_and_its_learner_names_the_classes(method, tmp_path):
    harder = {"label_noise": 0.2, "imbalance": 3, "label_delay": 4}
    options = {"benchmark": "digits", "method": method, "set": harder, **QUICK}
    run(**options, out=tmp_path / "a", stop_after_task=2)
    resumed, unbroken = (run(**options, out=tmp_path / name) for name in "ab")
    assert resumed["test_accuracy"] == unbroken["test_accuracy"]
    head = torch.load(tmp_path / "a/checkpoint.pt")["learner"]["labels"]
    assert resumed["head_classes"] == list(map(str, head))
    assert len(OnlineLearner.load(tmp_path / "a").classes) == len(head)
    (table,) = summarise(tmp_path)
    assert "label_noise=0.2, imbalance=3.0, label_delay=4" in table.title


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"label_delay": 10_000}, "the run has 114 batches"),
        ({"label_noise": 0.1, "tasks": 6}, "task 1 has one"),
        ({"imbalance": 0.5}, "imbalance=0.5"),
    ],
)
def test_an_impossible_stream_is_refused(changes, cause):
    with pytest.raises(UsageError, match=cause):
        taught(**changes)


def test_an_online_learner_s_stream_is_the_user_s():
    with pytest.raises(UsageError, match="a run's stream"):
        OnlineLearner(torch.nn.Linear(2, 1), label_noise=0.1)


class LastLabel(Oracle):
    """It predicts the first label of the latest batch that it has learnt."""

    def observe(self, inputs, labels):
        self.batches.append((inputs[:, 0].long(), labels))

    def predict(self, inputs):
        return self.batches[-1][1][:1].expand(len(inputs))


@pytest.mark.parametrize("changes", [{"online_accuracy": True}, {"label_noise": 0.3}])
def test_the_online_accuracy_scores_each_batch_before_it_is_learnt(changes):
    made = []

    def method(setup):
        made.append(LastLabel())
        return made[-1]

    result = run(method=method, data=DATA, set=changes, **QUICK)
    clean, given = zip(*made[-1].batches, strict=True)
    hits = sum(int((now == before[0]).sum()) for now, before in zip(clean[1:], given, strict=False))
    assert result["online_acc"] == pytest.approx(100 * hits / sum(map(len, clean)))


def test_late_labels_cost_the_online_accuracy_its_first_batches():
    result, rows, _ = taught()
    assert result["online_acc"] == pytest.approx(100 * (1 - 10 / len(rows)))
    assert taught(label_delay=3)[0]["online_acc"] == pytest.approx(100 * (1 - 40 / len(rows)))


def test_the_online_accuracy_resumes_and_changes_no_training(tmp_path):
    options = {"benchmark": "digits", "method": "er"} | QUICK
    plain = run(**options)
    whole = run(**options, set={"online_accuracy": True})
    for stop in (2, None):
        resumed = run(**options, set={"online_accuracy": True}, out=tmp_path, stop_after_task=stop)
    assert plain["online_acc"] is None and 80 < whole["online_acc"] == resumed["online_acc"]
    assert plain["test_accuracy"] == whole["test_accuracy"]
