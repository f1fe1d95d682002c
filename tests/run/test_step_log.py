"""The step log: its numbers, its file, and that it changes nothing."""

import copy

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ocar_repro import Replay, UsageError, methods, replay_loss, run
from ocar_repro._files import load_tensors
from ocar_repro._methods.step_log import StepLog

QUICK = {"quiet": True, "no_probe": True, "threads": 1, "device": "cpu", "eval": "tasks"}
DATA = torch.randint(256, (60, 8, 8, 1), dtype=torch.uint8), torch.arange(60) % 4


def network(classes):
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(108, classes))


@pytest.mark.parametrize("method", ["ocar", "mir", "lpr", "scr", "gdumb", "ocar-max"])
def test_logging_changes_neither_the_weights_nor_the_flops(method, tmp_path):
    options = {"method": method, "data": DATA, "network": network}
    options["set"] = {"epochs": 12} if method == "gdumb" else {"passes": 2}
    plain = run(**options, out=tmp_path / "plain", **QUICK)
    logged = run(**options, out=tmp_path / "logged", log_steps=True, **QUICK)
    weights = (load_tensors(f)["learner"]["model"] for f in tmp_path.glob("*/checkpoint.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert plain["train_flops"] == logged["train_flops"]
    steps = pd.read_csv(tmp_path / "logged/steps.csv")
    assert steps["step"].tolist() == list(range(1, 13)) and (steps["step_length"] > 0).all()
    assert ("kfac_kl" in steps) == method.startswith("ocar")


def test_the_columns_are_those_of_autograd(float64):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    old = copy.deepcopy(model)
    x, y = torch.randn(9, 3), torch.arange(9) % 3
    log = StepLog()
    with log.measuring(model, lambda: (x, y), new=4), torch.no_grad():
        for p in model.parameters():
            p += 0.3 * torch.randn_like(p)
    (row,) = log.take()
    names, start = zip(*old.named_parameters(), strict=True)
    change = tuple((p - q).detach() for p, q in zip(model.parameters(), start, strict=True))

    def kl(*weights):
        logits = torch.func.functional_call(old, dict(zip(names, weights, strict=True)), x)
        return F.kl_div(logits.log_softmax(1), old(x).softmax(1).detach(), reduction="batchmean")

    _, products = torch.autograd.functional.hvp(kl, start, change)
    new, replayed = (
        nn.utils.parameters_to_vector(torch.autograd.grad(F.cross_entropy(old(x[s]), y[s]), start))
        for s in (slice(4), slice(4, None))
    )
    expected = {
        "step_length": nn.utils.parameters_to_vector(change).norm(),
        "predicted_kl": sum((h * d).sum() for h, d in zip(products, change, strict=True)) / 2,
        "true_kl": kl(*model.parameters()),
        "new_gradient_norm": new.norm(),
        "replay_gradient_norm": replayed.norm(),
        "gradient_cosine": F.cosine_similarity(new, replayed, 0),
    }
    assert row == pytest.approx({name: value.item() for name, value in expected.items()})


def test_er_s_step_is_the_mean_of_the_two_logged_gradients(tmp_path):
    run(benchmark="digits", method="er", stop_after_task=1, out=tmp_path, log_steps=True, **QUICK)
    steps = pd.read_csv(tmp_path / "steps.csv")
    assert steps.loc[steps["batch"] == 1, "gradient_cosine"].isna().all()
    steps = steps[steps["batch"].between(2, 20)]
    a, b = steps["new_gradient_norm"], steps["replay_gradient_norm"]
    mean = (a**2 + b**2 + 2 * a * b * steps["gradient_cosine"]) ** 0.5 / 2
    assert steps["step_length"].tolist() == pytest.approx((0.2 * mean).tolist(), rel=1e-3)


def with_a_late_column(setup):
    def loss(step):
        if step.classes > 2:
            setup.log(**{"my, loss": replay_loss(step)})
        return replay_loss(step)

    return methods.er(setup).replace(loss=loss)


def test_a_resumed_log_equals_an_unbroken_one(tmp_path):
    options = {"method": with_a_late_column, "data": DATA, "log_steps": True} | QUICK
    run(out=tmp_path / "whole", **options)
    run(out=tmp_path / "parts", stop_after_task=1, **options)
    with (tmp_path / "parts/steps.csv").open("a") as file:  # as after a kill
        file.write("4,10,1,1,1,1,1,1\n4,11,0.")
    run(out=tmp_path / "parts", **options)
    whole, parts = (pd.read_csv(tmp_path / name / "steps.csv") for name in ("whole", "parts"))
    pd.testing.assert_frame_equal(whole, parts)
    assert whole["my, loss"].notna().tolist() == [False] * 9 + [True] * 9


def test_a_learner_of_one_s_own_gets_a_row_for_each_batch(tmp_path):
    class Own:
        def __init__(self, setup):
            inner = Replay(type(setup)(**vars(setup) | {"step_log": None}), 0.1)
            for name in ("observe", "predict", "state_dict", "load_state_dict"):
                setattr(self, name, getattr(inner, name))

    run(method=lambda setup: Own(setup), data=DATA, out=tmp_path, log_steps=True, **QUICK)
    steps = pd.read_csv(tmp_path / "steps.csv")
    assert steps["batch"].tolist() == list(range(1, 7)) and (steps["true_kl"] > 0).all()


def test_a_log_needs_a_folder_and_cannot_be_made_afterwards(tmp_path):
    with pytest.raises(UsageError, match="pass out"):
        run(method="er", data=DATA, log_steps=True, **QUICK)
    run(method="er", data=DATA, out=tmp_path, **QUICK)
    with pytest.warns(UserWarning, match="began without a step log"):
        run(method="er", data=DATA, out=tmp_path, log_steps=True, **QUICK)
