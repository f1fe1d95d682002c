"""What every method must do, and OCAR against a dense Fisher."""

import copy
import random

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from oracles import dense_solve, fisher_block, flat
from torch import nn
from torch.testing import assert_close

from ocar_repro import Averaged, Fitted, Ocar, Replay, check_method, run
from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._methods.buffer import Memory
from ocar_repro._methods.methods import METHODS, ocar
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import extract_features
from ocar_repro._nn.networks import Classifier

CPU = torch.device("cpu")


def learner_for(method, **settings):
    return build_learner(configure("digits", method, settings=settings), (8, 8, 1), 10, CPU)


def noise(n):
    return torch.randint(256, (n, 8, 8, 1), dtype=torch.uint8)


@pytest.mark.usefixtures("float64")
def test_exact_ocar_follows_the_paper_s_update_step_by_step():
    """Three batches, the second with new classes, against a dense Fisher from autograd."""
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.Tanh()), 3, 6)
    twin, views = copy.deepcopy(model), Views([0.5], [0.25], 0, False, CPU)
    memory = Memory(99, (2, 2, 1), CPU, torch.Generator())
    setup = Setup(model, memory, views, 2, 99, 1, lambda _: torch.Generator())
    options = {"lr": 0.05, "ema": 0.3, "damping_growth": 0.01, "classes_per_task": 2}
    learner = ocar(setup, **options, fisher="exact", refresh_every=1)
    images, labels = torch.randint(256, (6, 2, 2, 1)).byte(), torch.tensor([0, 1, 2, 3, 2, 3])
    averages, steps = {}, 0
    for seen, classes in [(2, 2), (4, 4), (6, 4)]:
        learner.observe(images[seen - 2 : seen], labels[seen - 2 : seen])
        x, weights = views.plain(images[:seen]), [classes / 2] * (seen - 2) + [1, 1]
        damping = 0.05 + 0.01 * steps
        for index in range(2):
            logits, updates = twin(x)[:, :classes], []
            loss = F.cross_entropy(logits, labels[:seen])
            for layer, a, live in [
                (twin.features[1], x.flatten(1), 3),
                (twin.head, twin.features(x), classes),
            ]:
                if index == 0:
                    a = F.pad(a, (0, 1), value=1.0).detach()
                    bias = slice(a.shape[1] - 1, live * a.shape[1], a.shape[1])
                    G, A = fisher_block(layer, logits, weights=weights)[bias, bias], a.T @ a / seen
                    old_G, old_A = averages.get(layer, (G, A))
                    G = 0.7 * old_G + 0.3 * G if old_G.shape == G.shape else G
                    averages[layer] = G, 0.7 * old_A + 0.3 * A
                raw = flat(
                    layer, torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
                )
                updates.append((layer, dense_solve(*averages[layer], raw[:live], damping)))
            for layer, update in updates:
                layer.weight.data[: len(update)] -= 0.05 * update[:, :-1]
                layer.bias.data[: len(update)] -= 0.05 * update[:, -1]
            steps += 1
        assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("method", METHODS)
def test_labels_are_only_names(method):
    clean, odd, names = learner_for(method), learner_for(method), torch.tensor([7, 2, 0, 900])
    for labels in (torch.arange(10) % 2, torch.arange(10) % 2 + 2):
        images = noise(10)
        clean.observe(images, labels), odd.observe(images, names[labels])
    weights = "model" if clean.has_network else "classifier"
    assert_close(odd.state_dict()[weights], clean.state_dict()[weights], rtol=0, atol=0)
    assert torch.equal(odd.predict(images), names[clean.predict(images)])


@pytest.mark.parametrize(("short_batch", "sizes"), [("learn", [10, 20, 11]), ("store", [10, 20])])
def test_every_batch_gets_its_passes(short_batch, sizes):
    learner, seen = learner_for("er", short_batch=short_batch), []
    learner.setup.model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for images in noise(21).split(10):
        learner.observe(images, torch.arange(len(images)) % 2)
    assert seen == [size for size in sizes for _ in range(3)] and len(learner.setup.memory) == 21


def test_methods_share_their_stream_and_replay_draws():
    er, curved = learner_for("er"), learner_for("ocar")
    for _ in range(15):
        images = noise(10)
        er.observe(images, torch.arange(10)), curved.observe(images, torch.arange(10))
    assert_close(er.state_dict()["memory"], curved.state_dict()["memory"])


@pytest.mark.parametrize("method", METHODS)
def test_a_buffer_keeps_the_first_task_and_a_tiny_one_still_runs(method, tmp_path):
    options = {"benchmark": "digits", "method": method, "stop_after_task": 2, "no_probe": True}
    first_task = {}
    for size in (0, 3, 100):
        settings = {"memory_size": size} | ({} if size == 100 else {"validation": 0.7})
        run(**options, set=settings, eval="every", out=tmp_path / str(size), quiet=True)
        curve = pd.read_csv(tmp_path / str(size) / "curve.csv")
        first_task[size] = curve.query("eval_task == 1")["accuracy"].tail(5).median()
    assert first_task[100] > (30 if method == "agem" else 80)  # A-GEM has no replay loss
    if method in ("er", "agem"):
        assert first_task[0] < 20


@pytest.mark.parametrize("method", ["scr", "er"])
def test_only_the_probe_of_scr_ignores_the_length_of_features(method, monkeypatch):
    def stretched(*args):
        features = extract_features(*args)
        rows = torch.arange(len(features), device=features.device)
        return features * 2.0 ** (rows % 9)[:, None]  # with no rounding

    options = {"benchmark": "digits", "method": method, "stop_after_task": 2, "quiet": True}
    plain = run(**options)["probed_acc"]
    monkeypatch.setattr("ocar_repro._benchmarks.experiment.extract_features", stretched)
    assert (run(**options)["probed_acc"] == plain) == (method == "scr")


@pytest.mark.parametrize("method", METHODS)
def test_the_checks_that_every_method_must_pass(method):
    often = {"er-lwf": {"teacher_every": 3}, "ocm": {"teacher_every": 3, "replay_size": 2}}
    often |= {"onpro": {"first_task_batches": 3, "replay_size": 2}, "gdumb": {"epochs": 2}}
    check_method(method, passes=1, **often.get(method, {}))


class Restless(Replay):
    def class_scores(self, images):
        self.setup.memory.draw(1)
        return super().class_scores(images)


class Fixed(Replay):
    def loss(self, step):
        return F.cross_entropy(step.all_logits + torch.zeros(2), step.labels)


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        (lambda setup: Replay(setup, random.random()), "running again"),
        (lambda setup: Restless(setup, 0.1), "predicting"),
        (lambda setup: Fixed(setup, 0.1), "a growing head"),
    ],
)
def test_the_checks_name_the_rule_that_is_broken(method, rule):
    with pytest.raises(AssertionError, match=rule):
        check_method(method, passes=1)


@pytest.mark.parametrize("predictor", [Averaged, Fitted])
def test_a_predictor_goes_on_any_loss_and_leaves_the_user_s_names_alone(predictor):
    class Mine(Replay):
        predictor = targets = tracks = parts = "mine"

        def loss(self, step):
            return F.cross_entropy(step.logits, step.labels, label_smoothing=0.1)

    def method(setup):
        return Mine(setup, 0.01, preconditioner=Ocar(setup, 0.01), predictor=predictor(setup))

    check_method(method, passes=1)
    assert run(benchmark="digits", method=method, stop_after_task=2, quiet=True)["acc"] > 85
