"""The units of features and targets: one transform, and which networks keep their own."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ocar_repro import OnlineLearner
from ocar_repro._nn.scaling import WARM_UP, Scaler

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
Z = np.random.default_rng(0).normal(size=(1500, 3))
RAW = Z * [0.03, 10, 800] + [7.4, 15, 101_300]
SIGNS = (Z[:, 0] > 0) * 1


def mlp(inputs=3, outputs=1, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def learnt(x, y, model=None, size=10**9, **options):
    learner = OnlineLearner(model or mlp(x.shape[1]), **options)
    for start in range(0, len(y), size):
        learner.observe(x[start : start + size], y[start : start + size])
    return learner


def awkward_table(seed, rows=300):
    """Normal, heavy-tailed, a rare flag, mostly zero, constant in the warm-up, and with -9999."""
    random = np.random.default_rng(seed)
    normal = random.normal(size=(3, rows))
    is_rare = random.random((3, rows)) < 0.03
    is_late = np.arange(rows) > WARM_UP + 5
    columns = [normal[0], random.standard_cauchy(rows), is_rare[0]]
    columns += [is_rare[1] * random.lognormal(3, 2, rows), is_late * normal[1]]
    return np.column_stack([*columns, np.where(is_rare[2], -9999, normal[2])]).round(2)


SEEDS = st.integers(0, 999)
UNITS = st.lists(st.tuples(st.floats(-9, 12), st.floats(-1e5, 1e5)), min_size=7, max_size=7)


@settings(max_examples=8)
@given(SEEDS, UNITS, st.booleans())
def test_rescaling_or_shifting_any_column_changes_no_prediction(seed, units, regresses):
    x = awkward_table(seed)
    powers, shifts = np.array(units).T
    other = (x + shifts[1:]) * 10 ** powers[1:]
    if regresses:
        y = x[:, 0] + 100 * x[:, 2] + 0.5
        moved = (y + shifts[0]) * 10 ** powers[0]
        ours = learnt(x, y, mlp(6).double(), passes=1).predict(x)
        theirs = learnt(other, moved, mlp(6).double(), passes=1, likelihood="gaussian")
        assert_close(
            theirs.predict(other) / 10 ** powers[0] - shifts[0], ours, atol=1e-3, rtol=1e-3
        )
    else:
        ours, theirs = (learnt(v, x[:, 0] > 0, passes=1).predict_proba(v) for v in (x, other))
        assert_close(theirs, ours, atol=1e-3, rtol=0)


@given(SEEDS, st.sampled_from([1, 7, 64, 300]))
def test_values_that_differ_stay_different_and_the_warm_up_fixes_every_encoding(seed, size):
    x = torch.from_numpy(awkward_table(seed))
    scaler = Scaler((6,), torch.float32, CPU)
    fixed = None
    for batch in x.split(size):
        scaler.observe(batch)
        if fixed is None and scaler.seen >= WARM_UP:
            fixed = scaler(x[: scaler.seen])
            scalings = scaler.scalings
    assert torch.equal(scaler(x[: len(fixed)]), fixed) and scaler.scalings == scalings
    for column, scaled in zip(x.T, scaler(x).T, strict=True):
        values, order = column.sort()
        assert torch.equal(scaled[order].diff().sign().double(), values.diff().sign())


def test_a_rare_large_target_is_learnt():
    has_claim = np.arange(1500) % 50 == 7
    learner = learnt(np.c_[has_claim, Z[:, :2]], 10 + Z[:, 0] + 1000 * has_claim)
    assert learner.predict([[1.0, 0, 0], [0, 0, 0]]) == pytest.approx([1010, 10], rel=0.2)


def test_a_prediction_far_beyond_the_targets_seen_grows_in_a_straight_line():
    assert abs(learnt(Z[:300], 5 * Z[:300, 0]).predict([[1e9, 0, 0]])[0]) < 1000


def test_a_late_outage_and_late_classes_far_out_leave_the_old_classes_alone():
    learner = learnt(RAW[:400], SIGNS[:400])
    learner.observe(RAW[400:500] * [0, 1, 1] - [9999, 0, 0], SIGNS[400:500])
    far = RAW[500:700] + np.outer(5 + 4 * SIGNS[500:700], [0, 1000, 0])
    learner.observe(far, 2 + SIGNS[500:700])
    assert (learner.predict(RAW[700:]) == SIGNS[700:]).mean() > 0.9
    assert (learner.predict(far) == 2 + SIGNS[500:700]).mean() > 0.9


def test_a_stream_that_leaves_the_range_of_its_warm_up_is_still_learnt():
    x = np.linspace(-3, 3, 1500)[:, None]
    y = 500 + 40 * np.sin(2 * x[:, 0]) + 4 * Z[:, 0]
    model = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), *mlp(64))
    assert np.abs(learnt(x, y, model, memory_size=100).predict(x) - y).mean() < y.std() / 2.5


def test_windows_are_scaled_as_their_flattened_twin():
    flat = RAW[:1200].reshape(300, 12)
    twin = learnt(flat, SIGNS[:1200:4]).predict_proba(flat)
    windows = flat.reshape(300, 4, 3)
    learner = learnt(windows, SIGNS[:1200:4], nn.Sequential(nn.Flatten(), *mlp(12)))
    assert_close(learner.predict_proba(windows), twin)


@pytest.mark.parametrize("options", [{}, {"drift": True}, {"freeze": True}])
def test_timestamps_are_scaled_before_the_cast(options):
    x = (1_700_000_000_000 + 100 * Z[:, :1]).astype(int)
    learner = learnt(x[:200], SIGNS[:200], nn.Linear(1, 1), **options)
    assert (learner.predict(x[200:]) == SIGNS[200:]).mean() > 0.9


@pytest.mark.parametrize("options", [{}, {"standardise": False}, {"freeze": True}])
def test_an_export_takes_features_in_either_precision(options):
    learner = learnt(Z[:40], SIGNS[:40], **options)
    module = learner.export()
    for x in (torch.tensor(Z[:5]), torch.tensor(Z[:5]).float()):
        assert_close(module(x).softmax(1), learner.predict_proba(x))


def test_a_bfloat16_network_predicts_in_the_precision_of_its_targets():
    x = torch.tensor(Z[:400]).float()
    guesses = learnt(x, 2000 + 2 * x[:, 0], mlp().bfloat16()).predict(x)
    assert guesses.dtype == torch.float32 and (guesses - 2000 - 2 * x[:, 0]).abs().mean() < 0.3


def first_layer_gets_raw_values(model, x, y, **options):
    """Whether the inputs arrive unscaled, once the learner has had ten samples."""
    received = []
    layer = next(m for m in model.modules() if isinstance(m, nn.Linear))
    layer.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0]))
    learnt(x[:10], y[:10], model, method="er", lr=1e-12, **options).predict(x[:1])
    return bool(received[-1].abs().max() > 50)


@pytest.mark.parametrize("size", [1, 10])
def test_no_random_network_keeps_its_units(size):
    for seed in range(15):
        regressor = mlp(seed=seed)
        if seed % 2:
            nn.init.kaiming_normal_(regressor[0].weight)
        level = regressor(torch.tensor(RAW).float()).mean().item()  # the targets are of its size
        y = level * (1 + 0.1 * Z[:, 1])
        assert not first_layer_gets_raw_values(regressor, RAW, y, size=size)
        assert not first_layer_gets_raw_values(mlp(3, 2, seed), RAW, SIGNS, classes=[0, 1])


def test_a_network_keeps_its_units_if_it_is_said_to_be_trained_or_prepares_its_inputs():
    class Dividing(nn.Identity):
        def forward(self, x):
            return x / 100

    trained, frozen, named = mlp(3, 2), mlp(), mlp()
    trained[0].weight.data *= 2
    frozen[0].requires_grad_(False)
    named.name_or_path = "someone/something"
    assert not first_layer_gets_raw_values(copy.deepcopy(trained), RAW, SIGNS)
    for model, options in [
        (trained, {"classes": [0, 1]}),
        (frozen, {}),
        (named, {}),
        (nn.Sequential(Dividing(), *mlp()), {}),
        (mlp(), {"standardise": False}),
        (mlp(), {"keep_units": True}),
    ]:
        assert first_layer_gets_raw_values(model, RAW, SIGNS, **options)


@pytest.mark.parametrize(("noise", "options"), [(0.1, {}), (3, {"keep_units": True})])
def test_a_trained_regressor_keeps_its_predictions_also_through_a_file(noise, options, tmp_path):
    model = nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor([[0, 2.0, 0]]), "bias": torch.tensor([300.0])})
    truth = 300 + 2 * RAW[:, 1]
    y = truth + noise * 20 * Z[:, 2]
    learnt(RAW[:3], y[:3], model, lr=1e-12, **options).save(tmp_path / "learner.pt")
    learner = OnlineLearner.load(tmp_path / "learner.pt", nn.Linear(3, 1))
    learner.observe(RAW[3:20], y[3:20])
    assert learner.predict(RAW) == pytest.approx(truth, abs=0.1)


def test_a_huge_value_is_refused_where_it_would_reach_the_network_as_it_is():
    learnt(1e20 * Z[:10], SIGNS[:10])
    with pytest.raises(ValueError, match=r"below 1e\+12"):
        learnt(1e20 * Z[:10], SIGNS[:10], standardise=False)


@pytest.mark.parametrize("drift", [False, True])
@pytest.mark.parametrize("memory_size", [0, 20])
def test_after_the_warm_up_memory_size_bounds_the_raw_rows_in_a_file(memory_size, drift, tmp_path):
    options = {"method": "ocar-auto", "memory_size": memory_size, "drift": drift, "passes": 1}
    learnt(RAW[:WARM_UP], SIGNS[:WARM_UP], **options).save(tmp_path / "learner.pt")
    contents = (tmp_path / "learner.pt").read_bytes()
    held = sum(row.tobytes() in contents for row in RAW)
    assert memory_size <= held <= memory_size * (1 + drift)
