"""Kernel quadrature: the stored samples stand in for those that were dropped."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ocar_repro._methods.buffer import Memory
from ocar_repro._methods.predictors import kernel_quadrature
from ocar_repro._methods.predictors.kernel_ridge import KernelRidgeHead

CPU = torch.device("cpu")


def offered(x, labels, size, refit_every=1):
    memory = Memory(size, x.shape[1:], CPU, torch.Generator().manual_seed(0), x.dtype)
    head = kernel_quadrature.QuadratureHead(0.7, 1.0, memory)
    for batch, rows in enumerate(torch.arange(len(x)).split(10), 1):
        arrived = x[rows], labels[rows], int(labels[: rows[-1] + 1].max()) + 1
        head.offered(*arrived, *memory.offer(*arrived))
        if batch % refit_every == 0:
            head.refit(memory.read(memory.filled())[0])
    return head


@pytest.mark.parametrize("seed", range(3))
def test_with_nothing_dropped_it_is_the_kernel_classifier_but_for_each_class_s_scale(seed):
    torch.manual_seed(seed)
    x, labels = torch.rand(60, 6).double(), torch.tensor([0] * 35 + [1] * 20 + [2] * 5)
    ours, plain = offered(x, labels, size=200), KernelRidgeHead(0.7, 1.0, CPU)
    plain.fit(x, labels, 3)
    queries = torch.rand(30, 6).double()
    assert_close(*(F.normalize(head(queries), dim=0) for head in (ours, plain)))


@pytest.mark.parametrize("refit_every", [1, 7, 42])
def test_dropped_copies_of_stored_samples_pass_on_their_whole_weight(refit_every):
    labels = torch.tensor([0] * 200 + [1] * 150 + [2] * 70)
    head = offered(torch.eye(3)[labels], labels, size=30, refit_every=refit_every)
    stored = F.one_hot(head.memory.labels[head.memory.filled()]).float()
    assert_close(stored.T @ head.credit, labels.bincount().diag().float(), atol=2.0, rtol=0.02)


def test_how_often_a_class_has_come_does_not_change_its_scores():
    labels = torch.tensor([0] * 400 + [1] * 20)
    scores = offered(torch.eye(2)[labels], labels, size=20)(torch.eye(2))
    assert_close(scores, torch.eye(2), atol=0.07, rtol=0)


def test_a_class_with_no_stored_sample_is_still_recognised():
    labels = torch.arange(300) // 100
    x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    head = offered(x[labels], labels, size=2)
    assert head(x).isfinite().all() and head(x)[2].argmax() == 2


def test_dropped_samples_do_not_pile_up_between_distant_fits(monkeypatch):
    monkeypatch.setattr(kernel_quadrature, "_MOST_WAITING", 25)
    labels = torch.arange(500) % 2
    head = offered(torch.eye(2)[labels], labels, size=10, refit_every=10**9)
    assert len(head.features) <= 35
    assert_close(head.credit.sum(0), torch.tensor([250.0, 250.0]), atol=0, rtol=0.02)
