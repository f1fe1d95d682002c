"""Whole steps of the baselines, where a chapter checks only a part."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ocar_repro import Setup
from ocar_repro._benchmarks.datasets import load_digits
from ocar_repro._build.config import configure
from ocar_repro._methods import methods
from ocar_repro._methods.baselines import rar
from ocar_repro._methods.baselines.lpr import shifted_gram
from ocar_repro._methods.buffer import Memory
from ocar_repro._nn.augment import Views
from ocar_repro._nn.networks import Classifier, mlp
from ocar_repro._run.experiment import Experiment

CPU = torch.device("cpu")


def setup_for(model, shape=(4, 4, 1)):
    memory, views = Memory(99, shape, CPU, torch.Generator()), Views([0.5], [0.25], 0, False, CPU)
    return Setup(model, memory, views, 1, 99, 1, lambda _: torch.Generator())


def noise(n, shape=(4, 4, 1)):
    return torch.randint(256, (n, *shape), dtype=torch.uint8)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(3, 7), st.integers(3, 7))
def test_shifts_give_the_sum_over_patches(n, channels, height, width):
    x = torch.randn(n, channels, height, width, dtype=torch.float64)
    a = F.unfold(x, 3, padding=1).view(n, channels, 9, -1).permute(0, 3, 2, 1).flatten(2)
    assert_close(shifted_gram(x)[0], torch.einsum("npi,npj->ij", a, a))


@pytest.mark.usefixtures("float64")
def test_lpr_s_step_solves_the_proximal_problem_of_every_layer():
    layers = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    features = nn.Sequential(*layers, nn.Conv2d(4, 2, 3, 2, 1, groups=2), nn.Flatten())
    model, shape = Classifier(features, 8, 2), (4, 4, 2)
    setup = setup_for(model, shape)
    learner = methods.lpr(setup, lr=0.1, omega=30, beta=1.5, refresh_passes=1)
    images, labels = noise(8, shape), torch.arange(8) % 2
    learner.observe(images[:4], labels[:4])
    twin, x = copy.deepcopy(model), setup.views.plain(images)
    F.cross_entropy(twin(x), labels).backward()
    learner.observe(images[4:], labels[4:])

    before, after, a = [*twin.eval().features, twin.head], [*features, model.head], x[:4]
    for old, new in zip(before, after, strict=True):
        if parameters := dict(old.named_parameters()):
            D = {k: (getattr(new, k) - p).detach().requires_grad_() for k, p in parameters.items()}
            if isinstance(old, nn.BatchNorm2d):
                u = (a.movedim(1, -1) - old.running_mean) / (old.running_var + old.eps)
                moved, q = u * D["weight"] + D["bias"], 16
            else:
                moved = torch.func.functional_call(old, D, a)
                q = moved[0, 0].numel()
            objective = 30 / q**1.5 / 4 * moved.square().sum() / 0.2 + sum(
                (p.grad * D[k]).sum() + D[k].square().sum() / 0.2 for k, p in parameters.items()
            )
            for slope in torch.autograd.grad(objective, list(D.values())):
                assert slope.abs().max() < 1e-10
        a = old(a).detach()


def test_rar_adds_the_attacked_batch_s_loss_to_er_s(monkeypatch):
    model, seen = mlp((4, 4, 1), 2), {}

    def spy(network, batch, *rest, attack=rar.attack):
        seen.update(ahead=network(batch[0]), batch=batch, moved=attack(network, batch, *rest))
        return seen["moved"]

    monkeypatch.setattr(rar, "attack", spy)
    setup, images, labels = setup_for(model), noise(8), torch.arange(8) % 2
    learner = methods.rar(setup, lr=0.1, look_ahead_lr=0.3, attack_weight=2)
    learner.observe(images[:4], labels[:4])
    ahead, twin, x = copy.deepcopy(model), copy.deepcopy(model), setup.views.plain(images)
    learner.observe(images[4:], labels[4:])

    F.cross_entropy(ahead(x), labels).backward()
    torch.optim.SGD(ahead.parameters(), 0.3).step()
    assert_close(seen["ahead"], ahead(seen["batch"][0]))
    attacked = F.cross_entropy(twin(seen["moved"]), seen["batch"][1])
    (F.cross_entropy(twin(x), labels) + 2 * attacked).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_close(model.state_dict(), twin.state_dict())


def test_agem_leaves_an_agreeing_gradient_alone():
    model, images, labels = mlp((4, 4, 1), 2), noise(4), torch.arange(4) % 2
    twin = copy.deepcopy(model)
    learners = methods.agem(setup_for(model), lr=0.1), methods.er(setup_for(twin), lr=0.1)
    for learner in 2 * learners:
        learner.observe(images, labels)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("method", "sizes"),
    [
        (methods.ocm, [[32 * 10, 10], [32 * 10, 10], [32 * (10 + 14), 14]]),
        (methods.onpro, [[32 * 10, 10], [32 * 10, 10, 2 * 10], [32 * (10 + 14), 14, 2 * 14]]),
    ],
)
def test_rotation_methods_replay_seven_images_a_class_after_the_first_task(method, sizes):
    model, seen = mlp((4, 4, 1), 2), []
    knowledge = {"teacher_every" if method is methods.ocm else "first_task_batches": 2}
    learner = method(setup_for(model), **knowledge)
    model.features.register_forward_pre_hook(lambda _, x: seen[-1].append(len(x[0])))
    for _ in sizes:
        seen.append([])
        learner.observe(noise(10), torch.arange(10) % 2)
    assert seen == sizes


def test_ocm_s_teacher_is_the_network_at_the_last_boundary():
    model = mlp((4, 4, 1), 2)
    learner, heads = methods.ocm(setup_for(model), teacher_every=2), []
    for _ in range(4):
        learner.observe(noise(4), torch.arange(4) % 2)
        heads.append(model.head.weight.clone())
    assert [torch.equal(learner.teacher[1].weight, h) for h in heads] == [False, True, False, False]


def test_onpro_feeds_back_the_pair_that_it_confuses():
    learner = methods.onpro(setup_for(mlp((4, 4, 1), 4)))
    memory = learner.setup.memory
    memory.offer(noise(80), torch.arange(80) % 4, 4)
    learner.prototype_rows = torch.tensor([0, 2, 3])
    learner.prototypes = torch.tensor([[0.0], [5.0], [5.01]])
    draws = [learner._feedback(memory.choose(60)) for _ in range(400)]
    first, second, share = (torch.stack(part) for part in zip(*draws, strict=True))
    assert (memory.labels[first[:, 54:]] == 2).all() and (memory.labels[second[:, 54:]] == 3).all()
    steps, pairs = (share[:, :54] > 0).any(1), share[:, 54:] > 0
    assert 0.14 < steps.float().mean() < 0.26 and share[:, :54].max() < 0.6
    assert 0.17 < (share[steps, :54] > 0).float().mean() < 0.23  # so 4% of the images in all
    assert torch.equal(pairs.any(1), pairs.all(1)) and 0.14 < pairs.float().mean() < 0.26


def test_iid_meets_the_same_images_with_no_order():
    er, iid = (Experiment(configure("digits", m), load_digits(), CPU, 3) for m in ("er", "iid"))
    rows = [torch.cat([batch for task in e.tasks for batch in task.batches]) for e in (er, iid)]
    assert torch.equal(*(r.sort().values for r in rows))
    assert [len(er.train[1][r[:100]].unique()) for r in rows] == [2, 6]
