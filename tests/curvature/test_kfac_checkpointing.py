"""KFAC under activation checkpointing: the same step, statistics and memory."""

import copy

import pytest
import torch
from oracles import Net, mlp, step
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ocar_repro import KFAC


def synced_stream(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False) if model.checkpoints else block(x)
    return x


def twins(*blocks):
    plain = Net(synced_stream, blocks=nn.ModuleList(blocks), checkpoints=False)
    checkpointed = copy.deepcopy(plain)
    checkpointed.checkpoints = True
    return plain, checkpointed


@pytest.mark.parametrize("fisher", ["probe", "exact"])
def test_the_step_and_the_statistics_are_those_of_the_plain_twin(fisher, float64):
    branches = Net(lambda m, x: m.a(x) * m.b(x).tanh(), a=nn.Conv2d(2, 3, 3), b=nn.Conv2d(2, 3, 3))
    middle = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(inplace=True), nn.Dropout(0.2))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))
    x, results = torch.randn(8, 2, 22, 22), []  # enough patches to be sampled
    for model in twins(branches, nn.BatchNorm2d(3), middle, nn.BatchNorm2d(3), head):
        torch.manual_seed(1)
        kfac = KFAC(model, fisher=fisher)
        kfac.update(model(x))
        results.append([copy.deepcopy(model.state_dict()), kfac.factors(), step(model, x, kfac)])
    assert_close(*results)


def test_padding_is_left_out_as_in_the_plain_twin(float64):
    x, mask = torch.randn(4, 5, 3), torch.arange(5) < torch.tensor([[5], [2], [3], [1]])
    factors = []
    for model in twins(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 3)):
        kfac = KFAC(model, fisher="exact")
        kfac.update(model(x), mask)
        factors.append(kfac.factors())
    assert_close(*factors)


def most_inputs_alive(depth):
    blocks = [nn.Sequential(nn.Tanh(), *mlp(8, 8, 8)) for _ in range(depth)]
    _, model = twins(*blocks)
    kfac, inputs, alive = KFAC(model), [], []

    def count():
        return sum(not storage.expired() for storage in inputs)

    def note(_, arguments):
        inputs.append(StorageWeakRef(arguments[0].untyped_storage()))
        alive.append(count())

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(note)
    logits = model(torch.randn(16, 8))
    assert count() == 0
    kfac.update(logits)
    logits.sum().backward()
    return max(alive)


def test_the_activations_alive_at_any_time_do_not_grow_with_the_depth():
    assert most_inputs_alive(24) == most_inputs_alive(8) < 16
