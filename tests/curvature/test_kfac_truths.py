"""KFAC against autograd, dense solves and other libraries."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles import Net, dense_solve, factors, fisher_block, flat, mlp, raw_step, step
from torch import nn
from torch.testing import assert_close

from ocar_repro import KFAC

pytestmark = pytest.mark.usefixtures("float64")
LIKELIHOODS = ["categorical", "gaussian", "bernoulli"]


def measured(model, x, weights=None, repeats=1, **options):
    kfac = KFAC(model, **{"fisher": "exact"} | options)
    outputs = model(x)
    for _ in range(repeats):
        kfac.update(outputs, weights)
    kfac.precondition()
    return kfac, outputs


def block(kfac, name):
    return torch.kron(*(factor.contiguous() for factor in factors(kfac, name)))


def convnet(norm=False):
    middle = nn.BatchNorm2d(3) if norm else nn.Identity()
    first, second = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 4, 3, stride=2, bias=False)
    return nn.Sequential(first, middle, nn.Tanh(), second, nn.Flatten(), nn.Linear(16, 4))


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("bias", [True, False])
def test_one_sample_through_an_mlp_is_exact(likelihood, bias):
    model = nn.Sequential(nn.Linear(3, 4, bias), nn.Tanh(), nn.Linear(4, 5, bias))
    weights = torch.tensor([2.5])
    kfac, outputs = measured(model, torch.randn(1, 3), weights, likelihood=likelihood)
    for name in "02":
        assert_close(
            block(kfac, name), fisher_block(model[int(name)], outputs, likelihood, weights)
        )


def test_deep_linear_regression_is_exact():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 2))
    kfac, outputs = measured(model, torch.randn(9, 3), likelihood="gaussian")
    for index, layer in enumerate(model):
        assert_close(block(kfac, str(index)), fisher_block(layer, outputs, "gaussian"))


SELECTIONS = {
    "slice": lambda z: z[:, 1:4],
    "mask": lambda z: z.masked_fill(torch.arange(6) == 2, -1000),
    "added mask": lambda z: z + torch.tensor([0, 0, -1000, 0, 0, 1.0]),
    "index": lambda z: z[:, [4, 0, 2]],
    "temperature": lambda z: z / 3,
    "log_softmax": lambda z: z.log_softmax(1),
    "doubled": lambda z: torch.cat([z, z], 1),
    "sum of two": lambda z: z[:, :3] + z[:, 3:],
    "regrouped": lambda z: z.view(2, 3),
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_whatever_lies_between_head_and_logits(selection):
    model = Net(lambda m, x: SELECTIONS[selection](m.head(x)), head=nn.Linear(3, 6))
    kfac, outputs = measured(model, torch.randn(1, 3))
    assert_close(block(kfac, "head"), fisher_block(model.head, outputs))


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("norm", [False, True])
def test_probes_average_to_the_exact_factors(likelihood, norm):
    model, x, weights = convnet(norm), torch.randn(4, 2, 5, 5), torch.tensor([1.0, 1, 4, 4])
    exact, _ = measured(model, x, weights, likelihood=likelihood)
    probed, _ = measured(model, x, weights, 200, likelihood=likelihood, fisher="probe")
    for name in "035":
        (G, A), (true_G, true_A) = factors(probed, name), factors(exact, name)
        assert_close(A, true_A)
        assert (G - true_G).norm() < (1e-12 if name == "5" else 0.1) * true_G.norm()


def test_sampled_patches_estimate_the_input_factor():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(8, 2, 32, 32) * torch.linspace(0.1, 2, 8)[:, None, None, None] + 1
    true_A = factors(measured(model, x)[0], "0")[1]
    A = factors(measured(model, x, repeats=20, fisher="probe")[0], "0")[1]
    assert 0 < (A - true_A).norm() < 0.02 * true_A.norm()


def test_step_is_the_dense_solve_with_averaged_factors():
    model, batches = mlp(3, 4, 3), [torch.randn(5, 3), torch.randn(5, 3)]
    kfac = KFAC(model, damping=0.02, fisher="exact", ema=0.3)
    ours = [step(model, x, kfac) for x in batches][-1]
    raw = raw_step(model, batches[-1])
    for index in (0, 2):
        G = A = 0
        for share, x in zip([0.7, 0.3], batches, strict=True):
            a = F.pad(model[:index](x), (0, 1), value=1.0).detach()
            A += share * a.T @ a / 5
            # A bias's gradient is the gradient at the layer's output.
            G += (
                share
                * fisher_block(model[index], model(x))[a.shape[1] - 1 :: a.shape[1]][
                    :, a.shape[1] - 1 :: a.shape[1]
                ]
            )
        names = [f"{index}.weight", f"{index}.bias"]
        expected = dense_solve(G, A, flat(model[index], [raw[n] for n in names]), 0.02)
        assert_close(flat(model[index], [ours[n] for n in names]), expected)


def test_wide_factors_take_the_banded_paths_to_the_same_answer():
    model, x = mlp(530, 2), torch.randn(7, 530)
    kfac = KFAC(model, damping=0.1)
    ours, raw = step(model, x, kfac), raw_step(model, x)
    a = F.pad(x, (0, 1), value=1.0)
    expected = dense_solve(factors(kfac, "0")[0], a.T @ a / 7, flat(model[0], raw.values()), 0.1)
    assert_close(flat(model[0], ours.values()), expected)


def channels_last_order(layer):
    """Where our columns sit among those of a library that flattens the weight as it is."""
    order = torch.arange(layer.weight[0].numel()).view(layer.weight[0].shape).movedim(0, -1)
    return order.flatten().tolist() + ([] if layer.bias is None else [-1])


def test_factors_agree_with_nngeometry():
    from nngeometry.metrics import FIM
    from nngeometry.object import PMatKFAC

    model, x = convnet(), torch.randn(6, 2, 5, 5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=6)
    theirs = FIM(model, loader, PMatKFAC).data
    kfac, _ = measured(model, x)
    for name, (A, G) in zip("035", theirs.values(), strict=True):
        order = channels_last_order(model[int(name)])
        # The product does not depend on how a library splits the scale between the factors.
        assert_close(block(kfac, name), torch.kron(G, A[order][:, order]))


@pytest.mark.parametrize(
    ("likelihood", "loss", "scale"),
    [("categorical", nn.CrossEntropyLoss, 1), ("gaussian", nn.MSELoss, 2)],
)
def test_factors_agree_with_curvlinops(likelihood, loss, scale):
    from curvlinops import KFACLinearOperator

    model, x = convnet(), torch.randn(6, 2, 5, 5)
    y = torch.zeros(6, dtype=torch.long) if likelihood == "categorical" else torch.zeros(6, 4)
    operator = KFACLinearOperator(
        model,
        loss(reduction="sum"),
        list(model.parameters()),
        [(x, y)],
        check_deterministic=False,  # would add to the factors a second time
        fisher_type="type-2",
        separate_weight_and_bias=False,
    )
    operator.compute_kronecker_factors()
    theirs = operator.state_dict()
    kfac, _ = measured(model, x, likelihood=likelihood)
    for name in "035":
        order = channels_last_order(model[int(name)])
        G, A = theirs["gradient_covariances"][name], theirs["input_covariances"][name]
        assert_close(6 * scale * block(kfac, name), torch.kron(G.contiguous(), A[order][:, order]))


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    each_axis = st.tuples(*[st.integers(1, 3 if axes < 3 else 2)] * axes)
    padding = draw(st.sampled_from(["same", "valid"]) | st.tuples(*[st.integers(0, 2)] * axes))
    return {
        "kind": [nn.Conv1d, nn.Conv2d, nn.Conv3d][axes - 1],
        "in_channels": groups * draw(st.integers(1, 2)),
        "out_channels": groups * draw(st.integers(1, 2)),
        "kernel_size": draw(each_axis),
        "stride": 1 if padding == "same" else draw(each_axis),
        "padding": padding,
        "dilation": draw(each_axis),
        "groups": groups,
        "bias": draw(st.booleans()),
        "padding_mode": draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(convolutions())
def test_any_convolution_whose_outputs_are_regressed_is_exact(options):
    """With every output a Gaussian mean, G is a multiple of I, so the step is a dense solve."""
    torch.manual_seed(0)
    conv = options.pop("kind")(**options)
    axes, groups = len(conv.kernel_size), conv.groups
    x = torch.randn(2, conv.in_channels, *[7 if axes < 3 else 3] * axes)
    model = Net(lambda m, x: m.conv(x).movedim(1, -1).flatten(1), conv=conv)
    kfac, outputs = measured(model, x, likelihood="gaussian", damping=0.1)

    def loss(*parameters):
        named = dict(zip(dict(model.named_parameters()), parameters, strict=True))
        return torch.func.functional_call(model, named, x).square().sum() / (2 * len(x))

    parameters = tuple(conv.parameters())
    rows = torch.autograd.functional.hessian(loss, parameters, vectorize=True)
    sizes = [p.numel() for p in parameters]
    hessian = torch.cat(
        [torch.cat([h.reshape(n, -1) for h in row], 1) for n, row in zip(sizes, rows, strict=True)]
    )
    index = flat(conv, torch.arange(sum(sizes)).split(sizes))
    outputs.sin().sum().backward()
    raw = flat(conv, [p.grad.clone() for p in parameters]).chunk(groups)
    kfac.precondition()
    ours = flat(conv, [p.grad for p in parameters]).chunk(groups)
    for group, columns in enumerate(index.chunk(groups)):
        A = hessian[columns[0]][:, columns[0]]
        if A.trace() > 0:
            assert_close(ours[group], dense_solve(torch.eye(len(columns)), A, raw[group], 0.1))


@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=4),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from(["probe", "exact"]),
    st.integers(0, 9),
)
def test_factors_are_semidefinite_and_the_step_descends(widths, batch, fisher, max_size):
    torch.manual_seed(0)
    model, x = mlp(*widths), torch.randn(*batch, widths[0])
    kfac = KFAC(model, fisher=fisher, max_factor_size=max_size)
    ours, raw = step(model, x, kfac), raw_step(model, x)
    assert sum((ours[name] * raw[name]).sum() for name in raw) > 0
    for name in kfac.state_dict()["curvature"]:
        for factor in factors(kfac, name):
            assert (factor if factor.ndim == 1 else torch.linalg.eigvalsh(factor)).min() > -1e-12
    heavy = step(model, x, damping=1e20, fisher=fisher)
    assert_close({name: 1e20 * g for name, g in heavy.items()}, raw)


def test_forward_only_is_the_identity_times_the_mean_over_patches():
    model, x = convnet(), torch.randn(5, 2, 5, 5)
    kfac, _ = measured(model, x, repeats=2, fisher="forward-only")
    patches = F.unfold(model[:3](x), 3, stride=2).mT.flatten(0, 1).detach()
    expected = torch.kron(torch.eye(4), patches.T @ patches / len(patches))
    assert_close(torch.kron(*(f.contiguous() for f in kfac.factors()["3"])), expected)


def test_forward_only_leaves_out_the_padding():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    x, mask = torch.randn(4, 6, 3), torch.arange(6) < torch.tensor([[2], [6], [3], [4]])
    padded, _ = measured(model, x, mask, fisher="forward-only")
    packed, _ = measured(model, x[mask], fisher="forward-only")
    assert_close(block(padded, "0"), block(packed, "0"))
