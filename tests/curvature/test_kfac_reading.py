"""KFAC's accessors against dense matrices and curvlinops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles import fisher_block, flat, mlp, raw_step, step
from torch import nn
from torch.testing import assert_close

from ocar_repro import KFAC

pytestmark = pytest.mark.usefixtures("float64")


def convnet():
    layers = nn.Conv2d(2, 4, (3, 2)), nn.Tanh(), nn.Conv2d(4, 3, 2, bias=False), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(18, 4)), torch.randn(6, 2, 5, 5)


def vector_for(model):
    return {name: torch.randn_like(p) for name, p in model.named_parameters()}


def part_of(vector, model, name):
    layer = model.get_submodule(name)
    return flat(layer, [vector[f"{name}.{key}"] for key, _ in layer.named_parameters()]).flatten()


def damped(G, A, damping):
    pi = (A.diag().mean() / G.diag().mean()).sqrt()
    G = G + damping**0.5 / pi * torch.eye(len(G))
    return torch.kron(G, A + damping**0.5 * pi * torch.eye(len(A)))


def test_for_one_sample_the_readings_are_those_of_autograd_s_fisher():
    model, x = mlp(3, 4, 3), torch.randn(1, 3)
    kfac, v = KFAC(model, fisher="exact"), vector_for(model)
    kfac.update(model(x))
    total = 0
    for name in "02":
        block, part = fisher_block(model[int(name)], model(x)), part_of(v, model, name)
        assert_close(torch.kron(*kfac.factors()[name]), block)
        assert_close(part_of(kfac.matvec(v), model, name), block @ part)
        assert_close(kfac.eigenvalues()[name], torch.linalg.eigvalsh(block))
        total += part @ block @ part
    assert_close(kfac.quadratic(v), total)


@given(st.integers(1, 420), st.integers(2, 4), st.booleans(), st.sampled_from([1e-4, 0.1]))
def test_solves_and_determinants_are_the_dense_ones_at_any_width(wide, narrow, on_inputs, damping):
    model = mlp(wide, narrow) if on_inputs else mlp(narrow, wide + 1)
    kfac, v = KFAC(model, damping), vector_for(model)
    kfac.update(model(torch.randn(7, model[0].in_features)))
    (G, A), part = kfac.factors()["0"], part_of(v, model, "0")
    root = torch.linalg.cholesky(damped(G, A, damping))
    assert_close(part_of(kfac.solve(v), model, "0"), part[:, None].cholesky_solve(root)[:, 0])
    assert_close(part_of(kfac.matvec(v), model, "0"), torch.kron(G, A) @ part)
    assert_close(kfac.logdet(), 2 * root.diag().log().sum())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_products_and_solves_agree_with_curvlinops(layout):
    from curvlinops import KFACInverseLinearOperator, KFACLinearOperator

    model, x = convnet()
    v, data = vector_for(model), [(x, torch.zeros(6, dtype=torch.long))]
    options = {"check_deterministic": False, "separate_weight_and_bias": False}
    parameters = list(model.parameters())
    theirs = KFACLinearOperator(
        model, nn.CrossEntropyLoss(), parameters, data, fisher_type="type-2", **options
    )
    product = theirs @ list(v.values())
    solved = KFACInverseLinearOperator(theirs, 0.01, use_heuristic_damping=True) @ list(v.values())
    kfac = KFAC(model.to(memory_format=layout), 0.01, "exact")
    kfac.update(model(x))
    assert_close(list(kfac.matvec(v).values()), product)
    assert_close(list(kfac.solve(v).values()), solved)
    assert_close(sum(values.sum() for values in kfac.eigenvalues().values()), theirs.trace)
    stored = theirs.state_dict()
    for name, factors in kfac.factors().items():
        G, A = (stored[f"{kind}_covariances"][name] for kind in ("gradient", "input"))
        assert_close(torch.kron(*factors), torch.kron(G.contiguous(), A.contiguous()))


@pytest.mark.parametrize("max_size", [8192, 5])
def test_grouped_and_diagonal_factors_are_in_the_weight_s_own_order(max_size):
    conv = nn.Conv1d(4, 6, 3, groups=2, bias=False)
    kfac, v = KFAC(conv, likelihood="gaussian", max_factor_size=max_size), vector_for(conv)
    kfac.update(conv(torch.randn(5, 4, 7) * torch.arange(1.0, 8)), class_axis=1)
    G, A = kfac.factors()[""]
    A = A.diag_embed() if max_size == 5 else A
    dense = torch.block_diag(*map(torch.kron, G, A))
    assert_close(kfac.matvec(v)["weight"].flatten(), dense @ v["weight"].flatten())
    assert_close(kfac.eigenvalues()[""], torch.linalg.eigvalsh(dense))
    blocks = [damped(g, a, kfac.damping) for g, a in zip(G, A, strict=True)]
    assert_close(kfac.logdet(), torch.block_diag(*blocks).logdet())


def test_a_reading_includes_each_update_and_changes_no_step():
    model, x = mlp(3, 200, 3), torch.randn(3, 6, 3)
    twin = copy.deepcopy(model)
    read, unread, v = KFAC(model, ema=0.3), KFAC(twin, ema=0.3), vector_for(model)
    step(model, x[0], read), step(twin, x[0], unread)
    penalties = [read.quadratic(v)]
    for batch in x[1:]:
        read.update(model(batch)), unread.update(twin(batch))
        penalties.append(read.quadratic(v))
        read.factors()["0"].G.zero_(), read.factors()["0"].A.zero_()
    assert len(set(map(float, penalties))) == 3
    raw = raw_step(model, x[0])
    solved, before = read.solve(raw), read.factors()
    raw_step(twin, x[0])
    read.precondition(), unread.precondition()
    assert_close(read.factors(), before, rtol=0, atol=0)
    for net in (model, twin):
        assert_close({name: p.grad for name, p in net.named_parameters()}, solved, rtol=0, atol=0)


def test_products_are_differentiable():
    model, x = convnet()
    kfac = KFAC(model, 0.1)
    kfac.update(model(x))
    weight, bias = (torch.randn_like(p).requires_grad_() for p in model[0].parameters())

    def both(weight, bias):
        v = {"0.weight": weight, "0.bias": bias}
        return kfac.quadratic(v), *kfac.solve(v).values()

    assert torch.autograd.gradcheck(both, (weight, bias), fast_mode=True)
    assert torch.autograd.gradgradcheck(both, (weight, bias), fast_mode=True)


def test_missing_names_are_zeros_and_parameters_without_factors_are_flat():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    kfac, v = KFAC(model), vector_for(model)
    kfac.update(model(torch.randn(6, 3)))
    assert not kfac.matvec(v)["1.weight"].any()
    assert torch.equal(kfac.solve(v)["1.bias"], v["1.bias"])
    whole = kfac.solve(v | {"0.bias": torch.zeros(4)})
    assert_close(kfac.solve({"0.weight": v["0.weight"]}), {"0.weight": whole["0.weight"]})
    assert kfac.quadratic({}) == 0


def test_float32_bands_solve_as_accurately_as_a_dense_factorisation():
    model, x = nn.Linear(900, 70).float(), (torch.randn(300, 900) + 1).relu().float()
    kfac = KFAC(model, 1e-3, likelihood="gaussian")
    kfac.update(model(x))
    a, v = F.pad(x.double(), (0, 1), value=1.0), vector_for(model)
    A = a.T @ a / 300
    pi, root = A.diag().mean().sqrt(), 1e-3**0.5
    A, D = A + root * pi * torch.eye(901), flat(model, v.values()).double() / (1 + root / pi)
    truth = torch.linalg.solve(A, D, left=False)
    dense = D.T.float().cholesky_solve(torch.linalg.cholesky(A.float())).T
    assert (flat(model, kfac.solve(v).values()) - truth).norm() < 5 * (dense - truth).norm()


@pytest.mark.parametrize(
    ("vector", "error", "message"),
    [
        (torch.zeros(8), TypeError, "a vector is a dict"),
        ({"0.weights": torch.zeros(2, 3)}, ValueError, "'0.weights' is not among"),
        ({"0.weight": torch.zeros(3, 2)}, ValueError, r"shape \(3, 2\).*has \(2, 3\)"),
        ({"0.weight": None}, TypeError, "'0.weight' must be a tensor"),
    ],
)
def test_a_bad_vector_is_named(vector, error, message):
    kfac = KFAC(model := mlp(3, 2))
    with pytest.raises(RuntimeError, match="no curvature yet"):
        kfac.solve(vector)
    kfac.update(model(torch.randn(4, 3)))
    with pytest.raises(error, match=message):
        kfac.solve(vector)


@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 6), st.booleans())
def test_the_input_factor_of_overlapping_patches_is_that_of_unfold(channels, height, width, last):
    conv, x = (
        nn.Conv2d(channels, 2, 3, padding=1, bias=False),
        torch.randn(3, channels, height, width),
    )
    kfac = KFAC(conv, likelihood="gaussian")
    kfac.update(conv(x.to(memory_format=torch.channels_last) if last else x).mean((2, 3)))
    a = F.unfold(x, 3, padding=1).mT.flatten(0, 1)
    assert_close(kfac.factors()[""].A, a.T @ a / 3)
