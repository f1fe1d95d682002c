"""OCAROptimizer: the built-in method's steps, in a loop of the user's."""

import copy
import importlib
import inspect
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import mlp, step
from torch import nn
from torch.testing import assert_close

from ocar_repro import KFAC, Classifier, Memory, Ocar, OCAROptimizer, Replay, Setup, Views, run

CPU = torch.device("cpu")


def learn(model, optimizer, seed, **options):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(seed))
    logits = model(x)
    optimizer.update(logits, new=5, **options)
    optimizer.zero_grad()
    F.cross_entropy(logits, torch.arange(8) % logits.shape[1]).backward()
    optimizer.step()


def test_the_readme_s_loop_takes_the_steps_of_the_built_in_method():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    (loop,) = [c for c in re.findall(r"``` python\n(.*?)```", readme, re.S) if "OCAROptimizer" in c]
    stream = [(torch.randn(10, 3, 32, 32), torch.arange(10) % 5 + 5 * (i // 2)) for i in range(6)]
    body = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten())
    model = Classifier(body, 32, 15)
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    exec(loop, {"model": model, "stream": stream, "torch": torch, "F": F})

    memory = Memory(2000, (3 * 32 * 32,), CPU, torch.Generator(), torch.float32)
    twin.features.insert(0, nn.Unflatten(1, (3, 32, 32)))
    views = Views([0.0], [1.0], 0, False, CPU)
    setup = Setup(twin, memory, views, 3, 10, 1, lambda _: torch.Generator().manual_seed(0))
    learner = Replay(setup, 7e-4, preconditioner=Ocar(setup, damping=7e-4))
    for x, y in stream:
        learner.observe(x.flatten(1), y)
    assert_close(list(model.parameters()), list(twin.parameters()), rtol=1e-4, atol=1e-6)
    assert (model.head.weight - start["head.weight"]).norm() > 0.01


def test_momentum_decay_and_a_scheduler_act_as_on_sgd_behind_kfac():
    ours = mlp(3, 4, 3)
    theirs, options = copy.deepcopy(ours), {"momentum": 0.5, "weight_decay": 0.01}
    optimizer = OCAROptimizer(ours, 0.1, 3, damping_growth=0.02, **options)
    sgd, kfac = torch.optim.SGD(theirs.parameters(), 0.1, **options), KFAC(theirs, ema=0.1385)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 8) for o in (optimizer, sgd)]
    for index in range(6):
        learn(ours, optimizer, index)
        kfac.damping = 0.1 + 0.02 * index
        logits = theirs(torch.randn(8, 3, generator=torch.Generator().manual_seed(index)))
        kfac.update(logits)
        sgd.zero_grad()
        F.cross_entropy(logits, torch.arange(8) % 3).backward()
        kfac.precondition()
        sgd.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("told", ["sliced", "masked", "classes", "replay_weight"])
def test_replayed_rows_weigh_the_classes_seen_over_those_of_a_task(told):
    model, x = mlp(3, 4, 10), torch.randn(8, 3)
    optimizer, kfac = OCAROptimizer(model, classes_per_task=2), KFAC(model)
    logits = model(x)[:, :6] if told == "sliced" else model(x)
    if told == "masked":
        logits = logits.masked_fill(torch.arange(10) >= 6, -torch.inf)
    options = {"classes": {"classes": 6}, "replay_weight": {"replay_weight": 3}}.get(told, {})
    optimizer.update(logits, new=5, **options)
    kfac.update(logits, torch.tensor([1.0] * 5 + [3.0] * 3))
    assert_close(optimizer.kfac.factors(), kfac.factors())


def test_padded_sequences_take_a_mask():
    model, mask = mlp(3, 4, 4), torch.arange(5) < torch.tensor([[5], [2], [3]])
    optimizer, kfac = OCAROptimizer(model, classes_per_task=2), KFAC(model)
    logits = model(torch.randn(3, 5, 3))
    optimizer.update({"logits": logits}, new=1, mask=mask)
    kfac.update(logits, torch.tensor([[1.0], [2.0], [2.0]]) * mask)
    assert_close(optimizer.kfac.factors(), kfac.factors())


def grow(model, how, outputs):
    head = nn.Linear(4, outputs)
    if how == "module":
        model[2] = head
    for name, p in head.named_parameters() if how != "module" else ():
        if how == "parameter":
            setattr(model[2], name, p)
        else:
            getattr(model[2], name).data, getattr(model[2], name).grad = p.data, None


@pytest.mark.parametrize("how", ["module", "parameter", "data"])
def test_a_head_that_grows_from_one_class_is_trained_and_saved(how):
    model = mlp(3, 4, 1)
    optimizer = OCAROptimizer(model, 0.1, 1, momentum=0.5)
    for outputs in (2, 3):
        learn(model, optimizer, 0)
        grow(model, how, outputs)
        before = model[2].weight.detach().clone()
        learn(model, optimizer, 1)
        assert_close(model[2].weight, before - 0.1 * model[2].weight.grad)
        assert optimizer.kfac.factors()["2"].G.shape == (outputs, outputs)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    model[0] = copy.deepcopy(model[0])  # whose parameters now come last in the group
    learn(model, optimizer, 2)
    restored = OCAROptimizer(twin := copy.deepcopy(model))
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    learn(model, optimizer, 3), learn(twin, restored, 3)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_a_restored_optimiser_continues_exactly(how):
    model = mlp(3, 200, 4)
    options = {"momentum": 0.5, "damping_growth": np.float64(0.01), "ema": np.float32(0.3)}
    optimizer = OCAROptimizer(model, np.float64(0.1), np.int64(2), **options)
    learn(model, optimizer, 0), learn(model, optimizer, 1)
    if how == "state_dict":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        restored = OCAROptimizer(twin := copy.deepcopy(model))
        restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        pair = model, optimizer
        twin, restored = (
            copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))
        )
    for seed in (2, 3):
        learn(model, optimizer, seed), learn(twin, restored, seed)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_refused_state_changes_nothing():
    other = OCAROptimizer(wide := mlp(3, 9, 3), 0.5, 1)
    learn(wide, other, 0)
    optimizer = OCAROptimizer(model := mlp(3, 4, 3), 0.1)
    for state in (other.state_dict(), torch.optim.SGD(model.parameters(), 0.5).state_dict()):
        with pytest.raises(ValueError, match=r"factors of '0'|state of an OCAROptimizer"):
            optimizer.load_state_dict(state)
        assert optimizer.param_groups[0]["lr"] == optimizer.kfac.damping == 0.1


def test_a_closure_and_a_grad_scaler_give_the_plain_step():
    model, x = mlp(3, 4, 3), torch.randn(8, 3)
    direction, before = step(model, x, damping=0.1), copy.deepcopy(model.state_dict())
    for scaler in (None, torch.amp.GradScaler("cpu", 256.0)):
        model.load_state_dict(before)
        optimizer = OCAROptimizer(model, 0.1, fisher="exact")

        def closure(optimizer=optimizer, scaler=scaler):
            optimizer.zero_grad()
            optimizer.update(logits := model(x))
            loss = F.cross_entropy(logits, torch.arange(8) % 2)
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        if scaler:
            closure()
            scaler.step(optimizer)
        else:
            assert optimizer.step(closure) > 0
        assert_close(model.state_dict(), {k: before[k] - 0.1 * direction[k] for k in before})


def test_mistakes_are_named():
    model = mlp(3, 4, 3)
    with pytest.raises(TypeError, match="takes the model itself"):
        OCAROptimizer(model.parameters())
    for name in (
        "lr",
        "classes_per_task",
        "damping",
        "damping_growth",
        "ema",
        "momentum",
        "fisher",
    ):
        with pytest.raises(ValueError, match=f"{name} must be"):
            OCAROptimizer(model, **{name: -1})
    optimizer = OCAROptimizer(model)
    logits = model(torch.randn(8, 3))
    for new in (9, -1, 2.0, torch.zeros(5, 3)):
        with pytest.raises(ValueError, match="number of new rows, from 0 to 8"):
            optimizer.update(logits, new)
    with pytest.raises(ValueError, match="classes_per_task"):
        optimizer.update(logits, new=5)
    with pytest.raises(ValueError, match=r"mask has shape \(7, 2\).* 8 "):
        optimizer.update(logits, mask=torch.ones(7, 2))
    logits.sum().backward()
    with pytest.raises(RuntimeError, match=r"call update\(logits\) first"):
        optimizer.step()


def test_a_user_s_method_on_ocar_takes_the_stream_s_classes_per_task(tmp_path):
    def own(setup):
        return Replay(setup, 0.1, preconditioner=Ocar(setup, damping=0.1))

    options = {"benchmark": "digits", "stop_after_task": 2, "eval": "tasks", "device": "cpu"}
    weights = []
    for name, method in [("own", own), ("ours", "ocar")]:
        run(method=method, out=tmp_path / name, quiet=True, no_probe=True, **options)
        weights.append(torch.load(tmp_path / name / "checkpoint.pt")["learner"]["model"])
    assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module", "formula"),
    [
        ("_curvature.fisher", "probe"),
        ("_curvature.factors", "outer_sum"),
        ("_curvature.blocks", "kronecker_factors"),
        ("_curvature.blocks", "moving_average"),
        ("_curvature.blocks", "kron_multiply"),
        ("_curvature.kronecker", "damping_ratio"),
        ("_curvature.kronecker", "share_damping"),
        (Ocar.__module__.removeprefix("ocar_repro."), "weight_of_replay"),
        ("optim", "damping_after"),
    ],
)
def test_an_experiment_calls_each_formula_that_the_book_exports(module, formula, monkeypatch):
    function = getattr(importlib.import_module(f"ocar_repro.{module}"), formula)
    assert "nbs/1_book/" in inspect.getsource(inspect.getmodule(function))

    def edited(*arguments):
        raise ZeroDivisionError(formula)

    monkeypatch.setattr(f"ocar_repro.{module}.{formula}", edited)
    with pytest.raises(ZeroDivisionError, match=formula):
        run(benchmark="digits", method="ocar", quiet=True)
