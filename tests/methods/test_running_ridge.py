"""Recursive least squares, against a dense solve."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ocar_repro._methods.predictors.running_ridge import RunningRidge

CPU = torch.device("cpu")


def dense(features, targets, damping):
    features = features.double()
    gram = features.T @ features + damping * torch.eye(features.shape[1])
    return torch.linalg.solve(gram, features.T @ targets.double())


@settings(max_examples=15)
@given(st.sampled_from([1, 7, 256, 257, 600]), st.integers(1, 200), st.integers(0, 99))
def test_any_order_and_any_batches_give_the_offline_solution(size, batch, seed):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (150,), generator=random)
    features = torch.randn(150, size, generator=random).relu() + 0.1 * labels[:, None]
    ridge = RunningRidge(size, 3.0, CPU)
    classes = 0
    for rows in torch.randperm(150, generator=random).split(batch):
        classes = max(classes, int(labels[rows].max()) + 1)
        ridge.learn(features[rows], F.one_hot(labels[rows], classes))
    targets = F.one_hot(labels).double()
    expected = dense(features, targets, 3.0)
    assert_close(ridge.weights, expected, atol=1e-5, rtol=0)
    explained = (targets * (features.double() @ expected)).sum(0)
    assert_close(ridge.explained, explained, atol=1e-3, rtol=0)


def test_a_long_stream_of_nearly_dependent_features_stays_exact():
    """The damped Gram matrix has a condition number over a million, which float32 cannot invert."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(60_000, 2, generator=random)
    features = (F.pad(x, (0, 1), value=1.0) @ torch.randn(3, 300, generator=random) / 20).relu()
    targets = F.one_hot((x.norm(dim=1) > 1).long())
    ridge = RunningRidge(300, 0.01, CPU)
    for rows in torch.arange(60_000).split(100):
        ridge.learn(features[rows], targets[rows])
    some = features[:2000].double()
    assert_close(some @ ridge.weights, some @ dense(features, targets, 0.01), atol=2e-3, rtol=0)


@pytest.mark.parametrize("rows", [20, 400])
def test_it_goes_on_from_sums_as_if_it_had_seen_their_rows(rows):
    features = torch.randn(rows + 30, 300, generator=torch.manual_seed(0)).double()
    targets = F.one_hot(torch.arange(rows + 30) % 3).double()
    first = features[:rows]
    ridge = RunningRidge.of_sums(first.T @ first, first.T @ targets[:rows], 2.0, CPU)
    ridge.learn(features[rows:], targets[rows:])
    assert_close(ridge.weights, dense(features, targets, 2.0), atol=1e-5, rtol=0)
