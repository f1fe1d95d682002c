"""`OnlineLearner` in a user's own loop."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LinearRegression
from tape import TapeCapture
from torch import nn
from torch.testing import assert_close

from ocar_repro import OnlineLearner, Replay
from ocar_repro._build.config import configure
from ocar_repro._build.formats import LEARNER_FORMAT
from ocar_repro._data.tensors import load_samples
from ocar_repro._methods.methods import METHODS
from ocar_repro._run.experiment import Experiment

pytestmark = pytest.mark.usefixtures("one_thread")
NAMES = np.array(["ash", "birch", "cedar", "elm", "fir", "gum"])
QUICK = {"gdumb": {"epochs": 2}, "er-lwf": {"teacher_every": 2}, "ocm": {"teacher_every": 2}}
QUICK |= {"onpro": {"first_task_batches": 2}}


def mlp(outputs=2, inputs=6):
    torch.manual_seed(0)
    layers = nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(16, outputs))


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))


def blobs(count=240, seed=0):
    """Six classes, which arrive two at a time."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) * 3 // count * 2 + torch.randint(2, (count,), generator=generator)
    return torch.randn(count, 6, generator=generator) + 5 * torch.eye(6)[y], y


def pictures(count=24):
    x, y = blobs(count)
    noise = torch.randint(60, (count, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    return (noise + 15 * x.view(-1, 2, 3).sum(1).abs()[..., None, None]).byte(), y


def feed(learner, x, y, size=10):
    for start in range(0, len(x), size):
        learner.observe(x[start : start + size], y[start : start + size])
    return learner


def state_of(learner):
    def numbers(value):
        if isinstance(value, dict):
            return {k: numbers(v) for k, v in value.items() if not isinstance(v, str | None)}
        return [numbers(item) for item in value] if isinstance(value, list) else value

    return copy.deepcopy(numbers(learner._trainer.learner_state()))


def assert_same(one, other):
    assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 7, 240])
def test_it_learns_names_in_batches_of_any_size_and_the_head_grows(size):
    (x, y), (queries, truth), model = blobs(), blobs(seed=1), mlp(outputs=1)
    learner = feed(OnlineLearner(model), x.numpy(), NAMES[y], size)
    guesses, chances = learner.predict(queries), learner.predict_proba(queries.numpy())
    assert (guesses == NAMES[truth]).mean() > 0.9
    assert (np.array(learner.classes)[chances.argmax(1)] == guesses).all()
    assert np.allclose(chances.sum(1), 1) and model[-1].out_features == 6


def test_it_gives_the_weights_of_a_run():
    config, data = configure("tensors", "ocar-auto", seed=3), load_samples(blobs())
    experiment = Experiment(config, data, torch.device("cpu"), network=mlp(6))
    while not experiment.is_finished:
        experiment.advance()
    learner = OnlineLearner(mlp(6), "ocar-auto", seed=3)
    for rows in (batch for task in experiment.tasks for batch in task.batches):
        assert len(rows) > 1
        learner.observe(data.train_inputs[rows], data.train_labels[rows])
    assert_same(state_of(learner)["average"], experiment.learner.state_dict()["average"])


@pytest.mark.parametrize(
    ("method", "extra"),
    [
        *((method, QUICK.get(method, {})) for method in METHODS),
        ("ocar-auto", {"freeze": True}),
        ("ocar", {"momentum": 0.5, "weight_decay": 0.1}),
        ("er", {"optimizer": "adam"}),
    ],
)
def test_every_method_grows_and_goes_on_from_its_file(method, extra, tmp_path):
    (x, y), extra = pictures(), {"passes": 1, "memory_size": 12, "augment": True} | extra
    whole = feed(OnlineLearner(cnn(), method, **extra), x[:16], y[:16], 4)
    whole.save(tmp_path / "learner.pt")
    other = cnn()
    nn.init.zeros_(other[0].weight)
    resumed = OnlineLearner.load(tmp_path / "learner.pt", other)
    assert_same(whole.predict_proba(x), resumed.predict_proba(x))
    for learner in (whole, resumed):
        feed(learner, x[16:], y[16:], 4)
    assert_same(whole.predict_proba(x), resumed.predict_proba(x))
    assert_same(state_of(whole), state_of(resumed))
    assert sorted(whole.classes) == list(range(6)) and whole.predict_proba(x).shape == (24, 6)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 14), min_size=2, max_size=5), st.integers(0, 3), st.booleans())
def test_saving_and_predicting_change_no_later_result(tmp_path_factory, sizes, stop, regresses):
    x, y = blobs(sum(sizes) + 2)
    y, path = x[:, 0] if regresses else y, tmp_path_factory.mktemp("saved") / "learner.pt"
    plain, disturbed = (OnlineLearner(mlp(1), memory_size=9) for _ in range(2))
    for index, rows in enumerate(torch.arange(len(x)).split([2, *sizes])):
        plain.observe(x[rows], y[rows])
        disturbed.observe(x[rows], y[rows])
        disturbed.predict(x)
        if index == stop:
            disturbed.save(path)
            disturbed = OnlineLearner.load(path, mlp(1))
    assert_same(state_of(plain), state_of(disturbed))


X, Y = blobs(10)
WITH_NAN = X.index_fill(0, torch.tensor(4), torch.nan)


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (WITH_NAN, Y + 50, "sample 4 of x holds nan"),
        (X * 1e30, Y, "must be finite and below"),
        (X[:, :5], Y, r"shape \(6,\), as before, not of float32 samples of shape \(5,\)"),
        (X[0], Y[:6], r"must be a batch of float32 samples of shape \(6,\)"),
        (X, Y[:9], "x has 10 samples, and y has 9"),
        (X[:1], 3, "a label for each sample"),
        (X[:2], [77, "cat"], "mix names and numbers"),
        (X[:2], [77, None], "not None"),
        (X[:2], [77, 0.5], "continuous value 0.5"),
        (X[:2], [77, 2**70], "too large"),
        (X, torch.eye(10), "one-hot"),
        ([[1, 2], [3]], [0, 1], "numbers of one shape"),
        ({"x": X}, Y, "a tokenizer's output"),
        (X.to(torch.complex64), Y, "complex"),
        (["a.png"], [0], "and not pictures"),
    ],
)
def test_a_bad_batch_is_named_in_a_line_and_leaves_no_trace(x, y, cause):
    learner = feed(OnlineLearner(mlp()), X, Y)
    before, classes = state_of(learner), learner.classes
    with pytest.raises(ValueError, match=cause) as refusal:
        learner.observe(x, y)
    assert "\n" not in str(refusal.value) and learner.classes == classes
    assert_same(state_of(learner), before)


def test_a_bad_first_batch_leaves_no_trace_either():
    learner = OnlineLearner(mlp())
    for x, y, cause in [(X[:, :4], Y, "cannot take a batch"), (X, X[:, :3], "for each target")]:
        with pytest.raises(ValueError, match=cause):
            learner.observe(x, y)
    for call in (lambda: learner.predict(X), learner.export, lambda: learner.save("never.pt")):
        with pytest.raises(ValueError, match="nothing yet"):
            call()
    assert_same(state_of(feed(learner, X, Y)), state_of(feed(OnlineLearner(mlp()), X, Y)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": 5}, "Did you mean memory_size"),
        ({"tasks": 5}, "setting of a run's stream"),
        ({"method": "ocra"}, "unknown method"),
        ({"method": "mir", "likelihood": "gaussian"}, "only classifies"),
        ({"classes": [1, 1]}, "twice"),
        ({"model": "resnet18"}, "timm:NAME"),
        ({"model": nn.Linear}, "must be an nn.Module"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        OnlineLearner(**{"model": mlp()} | options)


def test_every_container_gives_the_same_learner():
    x, y = blobs(30)
    table = pd.DataFrame(x.numpy(), columns=list("abcdef"))
    expected = feed(OnlineLearner(mlp()), x, y)
    for inputs, labels in [
        (x.double().numpy(), y.int().numpy()),
        (x.tolist(), y.float()[:, None]),
        (list(x), list(y)),
        (x.clone().requires_grad_(), y.tolist()),
        (table, pd.Series(y.numpy(), dtype="category")),
    ]:
        learner = OnlineLearner(mlp())
        with torch.inference_mode():
            feed(learner, inputs, labels)
            learner.observe(x[:0], y[:0])
        assert_close(state_of(learner), state_of(expected), rtol=0, atol=0, check_dtype=False)
    assert (learner.predict(table[list("fedcba")]) == expected.predict(x).numpy()).all()
    assert learner.predict(x[:0]).shape == (0,) and learner.predict_proba(x[:0]).shape == (0, 6)


def test_a_buffer_that_the_user_fills_again_is_not_kept():
    x, y = blobs(9)
    reusing, buffer = OnlineLearner(mlp()), torch.empty(1, 6)
    for sample, label in zip(x, y, strict=True):
        reusing.observe(buffer.copy_(sample), label[None])
    assert_same(state_of(reusing), state_of(feed(OnlineLearner(mlp()), x, y, 1)))


def test_files_pictures_and_bytes_are_the_same_images(tmp_path):
    x, y = pictures()
    images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in x]
    paths = [tmp_path / f"{index}.png" for index in range(len(x))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    sources = x, x.permute(0, 2, 3, 1).numpy(), images, pd.Series(map(str, paths))
    first, *others = (feed(OnlineLearner(cnn(), image_size=8), source, y) for source in sources)
    for other in others:
        assert_same(state_of(other), state_of(first))


def test_tokens_stay_whole_and_one_out_of_range_is_refused():
    model = nn.Sequential(nn.Embedding(6, 8), nn.Flatten(), nn.Linear(24, 2))
    tokens = torch.randint(6, (300, 3))
    learner = feed(OnlineLearner(model), tokens, tokens[:, 0] % 2)
    before = state_of(learner)
    with pytest.raises(ValueError, match="beyond the network's embedding"):
        learner.observe(tokens[:4] + 6, [0, 1, 2, 3])
    assert_same(state_of(learner), before)
    assert (learner.predict(tokens) == tokens[:, 0] % 2).float().mean() > 0.9


def test_classes_keep_the_meaning_of_a_trained_head():
    model = nn.Linear(6, 6, bias=False).double()
    model.weight.data = torch.eye(6).double()
    x, y = blobs()
    learner = feed(OnlineLearner(model, classes=range(6)), x[-20:], y[-20:])
    assert learner.classes == list(range(6)) and (learner.predict(x) == y).float().mean() > 0.95


@pytest.mark.parametrize("options", [{}, {"method": "ocar", "lr": 0.03}, {"method": "er"}])
def test_regression_finds_the_least_squares_fit_of_a_drifting_stream(options):
    x = torch.randn(1500, 3) + torch.linspace(-2, 2, 1500)[:, None] * torch.tensor([1, 0, 0])
    y = 5000 + x @ torch.tensor([[300.0, 0.1], [-200, 0.2], [0, -0.3]])
    y = y + torch.randn(1500, 2) * torch.tensor([20, 0.02])
    learner = feed(OnlineLearner(nn.Linear(3, 2), memory_size=200, **options), x, y)
    best = torch.tensor(LinearRegression().fit(x.double(), y.double()).predict(x.double()))
    assert ((learner.predict(x) - best).square().mean(0) < 0.02 * y.var(0)).all()
    stored = learner._trainer.setup.memory.images[:, 0]
    assert abs(stored.mean()) < 0.4 and len(stored) == 200  # a reservoir is of all the stream


def test_a_diverged_learner_does_not_replace_a_good_file(tmp_path):
    learner = feed(OnlineLearner(nn.Linear(6, 1), "er", standardise=False), X, X[:, 0])
    learner._trainer.learner.loss = lambda step: (step.logits - step.labels).square().mean()
    learner.save(path := tmp_path / "learner.pt")
    with pytest.raises(FloatingPointError, match="diverged"):
        feed(learner, 1e11 * X.repeat(9, 1), X[:, 0].repeat(9))
    with pytest.raises(FloatingPointError, match="diverged"):
        learner.save(path)
    assert OnlineLearner.load(path, nn.Linear(6, 1)).predict(X).isfinite().all()


def test_a_wrong_model_or_file_is_refused_and_the_model_is_untouched(tmp_path):
    feed(OnlineLearner(mlp()), X, Y).save(path := tmp_path / "learner.pt")
    wrong = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    before = copy.deepcopy(wrong.state_dict())
    with pytest.raises(ValueError, match="not the saved one"):
        OnlineLearner.load(path, wrong)
    assert_same(wrong.state_dict(), before)
    with pytest.raises(ValueError, match="pass it again"):
        OnlineLearner.load(path)
    torch.save(torch.load(path) | {"format": LEARNER_FORMAT + 1}, later := tmp_path / "later.pt")
    torch.save(before, foreign := tmp_path / "foreign.pt")
    path.write_bytes(path.read_bytes()[:-99])
    for file, cause in [(later, "upgrade"), (foreign, "not written by"), (path, "damaged")]:
        with pytest.raises(ValueError, match=cause):
            OnlineLearner.load(file, mlp())


def test_a_file_of_the_first_format_opens():
    path = Path(__file__).parents[1] / "stored" / "learner.pt"
    learner = OnlineLearner.load(path, nn.Linear(3, 1))
    assert learner.predict(5 * torch.eye(3)).tolist() == ["ash", "birch", "cedar"]
    assert feed(learner, torch.zeros(2, 3), ["elm"] * 2).classes[-1] == "elm"


def test_a_user_s_method_is_passed_again_and_never_imported_from_the_file(tmp_path):
    def mine(setup, *, lr=0.1):
        return Replay(setup, lr)

    learner = feed(OnlineLearner(mlp(), mine, lr=0.3), X, Y)
    learner.save(path := tmp_path / "learner.pt")
    with pytest.raises(ValueError, match="your own method"):
        OnlineLearner.load(path, mlp())
    loaded = OnlineLearner.load(path, mlp(), method=mine)
    assert_same(state_of(feed(loaded, X, Y)), state_of(feed(learner, X, Y)))


def test_its_state_stops_growing_once_the_replay_buffer_is_full(tmp_path):
    (x, y), learner, sizes = (
        blobs(),
        OnlineLearner(mlp(), memory_size=12, passes=1),
        [],
    )
    for _ in range(3):
        feed(learner, x.repeat(5, 1), y.repeat(5), 12).save(tmp_path / "learner.pt")
        sizes.append((tmp_path / "learner.pt").stat().st_size)
    assert max(sizes) - min(sizes) <= 64


@pytest.mark.parametrize("regresses", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_give_the_eager_learner(device, regresses, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("ocar_repro._nn.engine.capture_on", TapeCapture)
    x, y = blobs(600)
    eager, replayed = (
        OnlineLearner(nn.Sequential(*mlp(1)[:3], mlp(1)[-1]), device=device, graphs=graphs)
        for graphs in (False, True)
    )
    for learner in (eager, replayed):
        feed(learner, x, x[:, 0] if regresses else y)
    tolerance = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.02, "atol": 0.02}
    scores = [(each.predict if regresses else each.predict_proba)(x) for each in (eager, replayed)]
    assert_close(*scores, **tolerance)
    assert replayed._trainer.setup.engine.graphs.replays["_passes"] > 20
    assert_close(replayed.export()(x), eager.export()(x), **tolerance)
    twins = [copy.deepcopy(each) for each in (eager, replayed)]  # a copy goes on without graphs
    for twin in twins:
        twin.observe(x[:20], x[:20, 0] if regresses else y[:20])
    scores = [(twin.predict if regresses else twin.predict_proba)(x) for twin in twins]
    assert_close(*scores, **tolerance)


def test_exports_are_the_predictors_and_need_only_pytorch(tmp_path):
    (x, y), expected = pictures(), {}
    for method in ("ocar-auto", "er-plus", "scr", "ranpac"):
        learner = feed(OnlineLearner(cnn(), method, augment=True, **QUICK.get(method, {})), x, y)
        module = learner.export(tmp_path / f"{method}.pt2").eval()
        expected[method] = learner.predict_proba(x), learner.classes
        feed(learner, x, y)
        assert_close(module(x).softmax(1), expected[method][0])
    torch.save((x, expected), tmp_path / "expected.pt")
    script = """
import json, sys, torch
sys.modules["ocar_repro"] = None
x, expected = torch.load("expected.pt")
for method, (chances, classes) in expected.items():
    files = {"classes": ""}
    module = torch.export.load(f"{method}.pt2", extra_files=files).module()
    assert json.loads(files["classes"]) == classes
    for count in (1, 24):
        torch.testing.assert_close(module(x[:count]).softmax(1), chances[:count])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_network_that_fixes_the_size_of_its_batch_is_not_exported():
    class Flat(nn.Flatten):
        def forward(self, x):
            return x.reshape(len(x), -1)

    learner = feed(OnlineLearner(nn.Sequential(Flat(), *mlp()), "er"), *blobs(20))
    with pytest.raises(ValueError, match="fixes the size of its batch"):
        learner.export()


def test_a_copy_and_a_pickle_learn_apart_from_the_original():
    (x, y), original = blobs(60), OnlineLearner(mlp())
    twins = [feed(copy.deepcopy(original), X, Y)]
    before = state_of(feed(original, X, Y))
    twins += [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    ends = [state_of(feed(twin, x, y)) for twin in twins]
    assert_same(state_of(original), before)
    assert_same(ends, [state_of(feed(original, x, y))] * 3)


def test_weights_without_factors_take_the_step_of_zero_curvature():
    def moved(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(6, 4), nn.Linear(4, 2)).double()
        before = model[0].weight.detach().clone()
        OnlineLearner(model, passes=1, **options).observe(torch.arange(6).view(2, 3), [0, 1])
        return model[0].weight.detach() - before

    # Two samples leave the running error within 0.6% of 1.
    assert_close(
        moved(lr=1, damping=4, trust=1e9), moved(method="er", lr=1 / 4), rtol=0.013, atol=0
    )
