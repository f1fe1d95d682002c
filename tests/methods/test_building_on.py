"""The built-in methods as public functions, and `replace`."""

import pytest
import torch
from torch import nn

from ocar_repro import (
    Averaged,
    Ocar,
    OnlineLearner,
    UsageError,
    check_method,
    methods,
    replay_loss,
    run,
)
from ocar_repro._methods.methods import METHODS

X = torch.randint(256, (24, 8, 8, 1), dtype=torch.uint8)
Y = torch.arange(24) // 6
CHANGES = {
    "loss": lambda setup: lambda step: 3 * replay_loss(step),
    "preconditioner": lambda setup: Ocar(setup, damping=0.3),
    "buffer_policy": lambda setup: lambda memory, x, labels: torch.zeros_like(labels),
    "predictor": lambda setup: Averaged(setup, look_back=1),
}
CONTRASTIVE = ("scr", "ocm", "onpro", "mose")
REFUSED = {(name, part) for name in CONTRASTIVE for part in ("loss", "preconditioner")}
REFUSED |= {(name, part) for name in ("ranpac", "patch-ridge") for part in CHANGES}
REFUSED |= {("gdumb", "preconditioner"), ("gdumb", "predictor")}
SMALL = {"gdumb": {"epochs": 2}, "ocm": {"teacher_every": 2}}
SMALL |= {"er-max": {"filters": 4}, "ocar-max": {"filters": 4}}


def trained(name, part=None):
    def build(setup):
        learner = METHODS[name](setup, **SMALL.get(name, {}))
        return learner.replace(**{part: CHANGES[part](setup)}) if part else learner

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 4))
    learner = OnlineLearner(model, build, passes=1, batch_size=6)
    learner.observe(X, Y)
    return learner.predict_proba(X)


def test_every_method_is_public():
    assert {getattr(methods, name) for name in methods.__all__} == set(METHODS.values())


@pytest.mark.parametrize("name", METHODS)
def test_a_replacement_takes_effect_or_is_refused(name):
    usual = trained(name)
    for part in CHANGES:
        if (name, part) in REFUSED:
            with pytest.raises(UsageError, match="replace"):
                trained(name, part)
        else:
            assert not torch.equal(trained(name, part), usual), part


def test_a_function_that_is_called_directly_knows_the_stream_s_tasks():
    options = {"benchmark": "digits", "stop_after_task": 3, "no_probe": True, "quiet": True}
    for name, build in [("ocar", methods.ocar), ("er-lwf", methods.er_lwf)]:
        ours = run(method=name, set={"lr": 0.1}, **options)
        own = run(method=lambda setup, build=build: build(setup, lr=0.1).replace(), **options)
        assert (own["aaa"], own["train_flops"]) == (ours["aaa"], ours["train_flops"])


def test_the_teacher_of_a_plus_method_outlives_its_predictor():
    weights = []
    for changes in (lambda setup: {}, lambda setup: {"predictor": None}):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
        build = lambda setup, changes=changes: methods.er_plus(setup).replace(**changes(setup))  # noqa: E731
        OnlineLearner(model, build, batch_size=6).observe(X, Y)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_new_loss_may_call_the_old_one_and_passes_the_checks():
    def doubled(setup):
        base = methods.ocar_derpp(setup)
        return base.replace(loss=lambda step: 2 * base.loss(step), predictor=Averaged(setup))

    check_method(doubled)


def test_a_misspelt_name_is_refused():
    with pytest.raises(UsageError, match=r"cannot replace policy\. It can: loss, preconditioner"):
        run(benchmark="digits", method=lambda setup: methods.er(setup).replace(policy=None))
