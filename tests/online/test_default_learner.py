"""What the default learner promises: late classes, scaling, outliers, drift, text and threads."""

import copy
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

from ocar_repro import OnlineLearner, run

pytestmark = pytest.mark.usefixtures("one_thread")
DIGITS, NUMERALS = load_digits(return_X_y=True)
DIGITS = DIGITS / 16
Z = np.random.default_rng(0).normal(size=(900, 3))
HEIGHTS = 20 + Z @ [3, 2, 4] + np.random.default_rng(1).normal(0, 0.5, 900)


def mlp(inputs, *more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), *more, nn.Linear(32, 1))


def learnt(x, y, model=None, method="ocar-max", size=10**9, **options):
    learner = OnlineLearner(model or mlp(x.shape[1]), method, **options)
    for start in range(0, len(y), size):
        learner.observe(x[start : start + size], y[start : start + size])
    return learner


def error(x, y=HEIGHTS, **options):
    return np.abs(learnt(x[:600], y[:600], **options).predict(x[600:]) - HEIGHTS[600:]).mean()


@pytest.mark.parametrize(("freeze", "size"), [(False, 10), (False, 1), (True, 10)])
def test_a_late_class_is_predicted_after_twenty_samples(freeze, size):
    old, new = np.flatnonzero(NUMERALS[:1200] != 3), np.flatnonzero(NUMERALS == 3)
    learner = learnt(DIGITS[old], NUMERALS[old], freeze=freeze)
    others = 1200 + np.flatnonzero(NUMERALS[1200:] != 3)
    before = (learner.predict(DIGITS[others]) == NUMERALS[others]).mean()
    for rows in np.split(new[:100:5], 20 // size):
        learner.observe(DIGITS[rows], NUMERALS[rows])
    assert (learner.predict(DIGITS[new[100:]]) == 3).mean() > 0.7
    assert (learner.predict(DIGITS[others]) == NUMERALS[others]).mean() > before - 0.03


@settings(max_examples=5)
@given(st.lists(st.floats(-3, 5), min_size=3, max_size=3), st.floats(-100, 100))
def test_features_in_any_units_give_the_error_of_standardised_ones(powers, offset):
    assert error((Z + offset) * 10 ** np.array(powers)) < 1.25 * error(Z)


def test_a_run_standardises_too_and_its_learner_keeps_the_units(tmp_path):
    raw, y = Z * [3e4, 10, 1e-3] + [2e5, 2000, 0], (Z[:, 2] > 0) + 2 * (Z[:, 1] > 0)
    options = {"data": (raw, y), "method": "ocar-max", "quiet": True, "no_probe": True}
    run(**options, out=tmp_path / "a", stop_after_task=1)
    resumed, whole = (run(**options, out=tmp_path / name) for name in "ab")
    assert resumed["test_accuracy"] == whole["test_accuracy"] and whole["acc"] > 90
    assert run(**options, set={"standardise": False})["acc"] < 70
    learner = OnlineLearner.load(tmp_path / "a", device="cpu")
    assert (learner.predict(raw) == y).mean() > 0.9
    x = torch.tensor(raw).float()
    assert_close(learner.export()(x).softmax(1), learner.predict_proba(x))


@pytest.mark.parametrize("size", [1, 20])
def test_a_trained_regressor_keeps_its_predictions_whatever_its_units(size):
    model, x = nn.Linear(3, 1), torch.tensor(Z * [300, 10, 1] + [1000, 0, 0]).float()
    model.load_state_dict({"weight": torch.tensor([[0.2, -1, 2]]), "bias": torch.tensor([300.0])})
    y = model(x).detach()[:, 0]
    for count in (1, 4, 20):
        learner = learnt(x[:count], y[:count], copy.deepcopy(model), size=size)
        assert (learner.predict(x) - y).abs().mean() < 0.02 * y.std()


def test_a_trained_classifier_keeps_its_predictions_and_exports_them():
    model, x = nn.Linear(3, 3, bias=False), torch.tensor(100 * Z).float()
    model.weight.data = torch.eye(3)
    learner = learnt(x[:25], (y := x.argmax(1))[:25], model, classes=range(3))
    assert (learner.predict(x) == y).float().mean() > 0.98
    learner.observe(x[y == 0][:40], y[y == 0][:40])
    assert_close(learner.export()(x).softmax(1), learner.predict_proba(x))


@pytest.mark.parametrize(("row", "value"), [(0, -9999), (7, 1e3), (205, 1e12), (590, -1e25)])
@pytest.mark.parametrize("size", [1, 10])
def test_one_outlying_target_does_no_harm(row, value, size):
    spoilt = np.where(np.arange(900) == row, value, HEIGHTS)
    assert error(Z, spoilt, size=size, likelihood="gaussian") < 1.4 * error(Z, size=size)


@pytest.mark.parametrize(("row", "value"), [(0, -9999), (5, 1e9), (300, -9999)])
@pytest.mark.parametrize("method", ["ocar-max", "ocar-auto"])
def test_one_outlying_row_does_no_harm(row, value, method):
    def accuracy(x):
        learner = learnt(x[:800], NUMERALS[:800], method=method)
        return (learner.predict(DIGITS[800:]) == NUMERALS[800:]).mean()

    assert (
        accuracy(np.where(np.arange(1797)[:, None] == row, value, DIGITS)) > accuracy(DIGITS) - 0.04
    )


def test_small_differences_between_large_targets_survive(tmp_path):
    learnt(Z, 1.7e9 + HEIGHTS).save(tmp_path / "learner.pt")
    guesses = OnlineLearner.load(tmp_path / "learner.pt", mlp(3)).predict(Z)
    assert np.abs(guesses - 1.7e9 - HEIGHTS).mean() < 0.7


def test_adam_keeps_its_own_rate_in_a_regression():
    assert error(Z, optimizer="adam") == error(Z, optimizer="adam", lr=0.001)


def test_a_replay_buffer_smaller_than_the_classes_does_ocar_plus_no_harm():
    learners = (
        learnt(DIGITS[:500], NUMERALS[:500], None, "ocar-plus", memory_size=n) for n in (0, 3)
    )
    without, few = ((learner.predict(DIGITS) == NUMERALS).mean() for learner in learners)
    assert few > without - 0.03


def test_with_drift_it_follows_labels_that_swap_and_goes_on_from_its_file(tmp_path):
    names = np.array(["low", "high"])[(Z[:, 0] > 0) ^ (np.arange(900) >= 600) * 1]
    for drift, (low, high) in {True: (0.85, 1), False: (0, 0.6)}.items():
        learner = learnt(Z[:700], names[:700], size=5, drift=drift)
        assert low < (learner.predict(Z[700:]) == names[700:]).mean() <= high
        learner.save(tmp_path / "learner.pt")
        twin = OnlineLearner.load(tmp_path / "learner.pt", mlp(3))
        for each in (learner, twin):
            each.predict(Z[:3]) if each is twin else None
            each.observe(Z[700:720], [*names[700:719], "new"])
        assert (learner.predict_proba(Z[:9]) == twin.predict_proba(Z[:9])).all()
        assert learner.predict_proba(Z[:9]).shape == (9, 3)


def texts(count, seed):
    """The class of a text is its first word's."""
    random = np.random.default_rng(seed)
    words = [
        [n % 3 + 3, *random.integers(6, 20, random.integers(1, 4 + seed % 5))] for n in range(count)
    ]
    longest = max(map(len, words))
    ids = torch.tensor([[*row, *[0] * (longest - len(row))] for row in words])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, torch.arange(count) % 3


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "DistilBertModel"])
def test_a_hugging_face_model_learns_from_texts_of_any_length(kind, freeze, tmp_path):
    transformers = pytest.importorskip("transformers")

    def model():
        sizes = {
            "vocab_size": 20,
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "initializer_range": 0.3,
        }
        sizes |= {"num_attention_heads": 2, "max_position_embeddings": 12}
        sizes |= {"hidden_dim" if "Distil" in kind else "intermediate_size": 16}
        return (cls := getattr(transformers, kind))(cls.config_class(**sizes)).eval()

    learner = OnlineLearner(model(), freeze=freeze, passes=1)
    for seed in range(21):
        learner.observe(*texts(10, seed))
    x, y = texts(60, 104)
    assert (learner.predict(x) == y.numpy()).mean() > (0.6 if freeze else 0.85)  # random weights
    unpadded = {"input_ids": [row[row > 0].tolist() for row in x["input_ids"]]}
    learner.save(tmp_path / "learner.pt")
    twin = OnlineLearner.load(tmp_path / "learner.pt", model())
    assert_close(twin.predict_proba(unpadded), learner.predict_proba(x))
    for ids, cause in [([[3] * 13], "truncation=True"), ([[20]], "rows 0 to 19")]:
        with pytest.raises(ValueError, match=cause):
            learner.observe({"input_ids": ids}, [0])


def test_a_thread_that_predicts_sees_whole_steps_and_changes_nothing():
    def learner():
        return learnt(Z[:10], y[:10], mlp(3, nn.Dropout(0.3)), "ocar-auto")

    y = (Z[:, 0] > 0) * 1
    alone, served, answers, done = learner(), learner(), [], threading.Event()
    steps = [alone.predict_proba(Z[:5]).tobytes()]
    for rows in np.arange(10, 400).reshape(-1, 10):
        alone.observe(Z[rows], y[rows])
        steps.append(alone.predict_proba(Z[:5]).tobytes())

    def serve():
        while not answers or not done.is_set():
            answers.append(served.predict_proba(Z[:5]).tobytes())

    (thread := threading.Thread(target=serve)).start()
    served.observe(Z[10:400], y[10:400])
    done.set(), thread.join()
    assert set(answers) <= set(steps) and served.predict_proba(Z[:5]).tobytes() == steps[-1]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_at_the_end_of_a_batch_or_else_nothing_is_saved(presses, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    fuse, y = [], np.arange(60) // 25

    class Interrupted(nn.Identity):
        def forward(self, x):
            for _ in range(presses if fuse and fuse.pop() else 0):
                signal.raise_signal(signal.SIGINT)
            return x

    whole, learner = (learnt(Z[:50], y[:50], mlp(3, Interrupted())) for _ in range(2))
    whole.observe(Z[50:60], y[50:])
    fuse += [True, False]
    with pytest.raises(KeyboardInterrupt):
        learner.observe(Z[50:70], [2] * 20)
    if presses == 2:
        with pytest.raises(ValueError, match="cut short"):
            learner.save(tmp_path / "learner.pt")
    else:
        learner.save(tmp_path / "learner.pt")
        loaded = OnlineLearner.load(tmp_path / "learner.pt", mlp(3, Interrupted()))
        assert (loaded.predict_proba(Z) == whole.predict_proba(Z)).all()


def test_load_takes_the_settings_that_can_change(tmp_path):
    learnt(Z[:50], HEIGHTS[:50]).save(path := tmp_path / "learner.pt")
    moved = []
    for changes in ({}, {"lr": 1e-12}):
        learner = OnlineLearner.load(path, mlp(3), **changes)
        before = copy.deepcopy(learner._model[0].weight)
        learner.observe(Z[50:90], HEIGHTS[50:90])
        moved.append((learner._model[0].weight - before).norm())
    assert moved[1] < 1e-6 * moved[0]
    with pytest.raises(ValueError, match=r"memory_size cannot change.*lr"):
        OnlineLearner.load(path, mlp(3), memory_size=5)
