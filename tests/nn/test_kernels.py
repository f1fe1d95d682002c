"""Fast inference and the CPU's kernels, against PyTorch's own layers."""

import copy
import platform

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ocar_repro import KFAC
from ocar_repro._cpu import compiler, training_kernel, winograd
from ocar_repro._nn import inference
from ocar_repro._nn.kernels import use_kernels
from ocar_repro._nn.networks import Block, ConvNorm, slim_resnet18


def view(images):
    return images.permute(0, 3, 1, 2) / 128 - 1


@pytest.mark.parametrize(
    ("count", "shape", "threads"),
    [(1, (32, 32, 3), 1), (131, (32, 32, 3), 2), (3, (64, 64, 1), 1), (3, (32, 64, 3), 1)],
)
def test_fast_features_are_the_eval_mode_features(count, shape, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    network = slim_resnet18(shape, 10).features
    for norm in (m for m in network.modules() if isinstance(m, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.running_var):
            tensor.uniform_(0.5, 2)
        for tensor in (norm.bias.data, norm.running_mean):
            tensor.normal_(0, 0.2)
    images = torch.randint(256, (count, *shape), dtype=torch.uint8)
    ours = inference.extract_features(network, images, view)
    with torch.no_grad():
        assert_close(ours, network.eval()(view(images)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cc", ["false", "no-such-compiler"])
def test_evaluation_does_without_a_compiler(cc, monkeypatch):
    monkeypatch.setenv("CC", cc)
    monkeypatch.setattr(inference, "kernel", winograd.kernel.__wrapped__)
    network, images = slim_resnet18((32, 32, 3), 10).features, torch.ones(2, 32, 32, 3).byte()
    assert inference.backend(network, images) == "folded"
    assert_close(inference.extract_features(network, images, view), network.eval()(view(images)))


def test_evaluation_restores_each_module_s_own_mode():
    network = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3))
    inference.extract_features(network, torch.randn(4, 3), lambda x: x)
    assert [m.training for m in network] == [False, True] and network[1].num_batches_tracked == 0


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("shape", [(11, 32, 32, 3), (3, 64, 64, 3)])
def test_steps_train_alike_with_and_without_the_kernels(shape):
    fast, x = slim_resnet18(shape[1:], 10), view(torch.randint(256, shape))
    plain, labels, used = copy.deepcopy(fast), torch.arange(len(x)) % 10, []
    use_kernels(fast)
    for model in (fast, plain):
        kfac, logits = KFAC(model, 1.0, seed=0), model(x)
        used.append(type(model.features.stem(x).grad_fn).__name__)
        loss = nn.functional.cross_entropy(logits + model(x[:1]).mean(), labels)
        kfac.update(logits)
        loss.backward()
        kfac.precondition()
    assert ["Fused" in name for name in used] == [bool(winograd.kernel()), False]
    assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        # Rounding flips a few ReLUs, and each flip changes the gradient by more than rounding.
        assert (ours.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm()


def penalised(block, x):
    (slope,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(block.parameters()))


def transformed(block, x):
    state = {name: tensor.clone() for name, tensor in block.eval().state_dict().items()}
    return [torch.func.grad(lambda x: torch.func.functional_call(block, state, x).sum())(x)]


def hooked(block, x):
    seen = []
    block.first.norm.register_forward_hook(lambda _, __, y: seen.append(y.clone()))
    block(x)
    return seen


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("use", [penalised, transformed, hooked])
def test_the_kernels_take_nothing_away_from_a_user_s_method(use):
    plain, x = Block(20, 20, 1), torch.randn(8, 20, 32, 32, requires_grad=True)
    use_kernels(fast := copy.deepcopy(plain))
    found = list(zip(use(fast, x), use(plain, x), strict=True))
    assert found and all((ours - theirs).norm() < 0.01 * theirs.norm() for ours, theirs in found)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(("cc", "threads"), [("cc", 1), ("cc", 2), ("cc -mno-avx512f", 2)])
def test_the_training_kernels_are_right_at_each_vector_width(cc, threads, monkeypatch):
    build = training_kernel._kernel
    if cc != "cc" and torch.backends.cpu.get_cpu_capability() == "AVX512":  # else it is the same
        monkeypatch.setenv("CC", cc)
        build = build.__wrapped__
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    if not (library := build()):
        pytest.skip("no C compiler")
    monkeypatch.setattr(training_kernel, "_kernel", lambda: library)
    for channels, side in [(20, 32), (40, 16), (80, 8), (160, 4)]:
        unit = ConvNorm(channels, channels, 3, 1, relu=False)
        twin, x = copy.deepcopy(unit).double(), torch.randn(23, channels, side, side)
        use_kernels(unit)
        y, exact = unit(x.requires_grad_()), twin(x.double())
        assert "Winograd" in type(y.grad_fn.next_functions[0][0]).__name__
        error = torch.randn_like(y)
        ours, truths = (
            [z, *torch.autograd.grad(z, (x, *layers.parameters()), error)]
            for z, layers in [(y, unit), (exact, twin)]
        )
        for value, truth in zip(ours, truths, strict=True):
            assert (value - truth).norm() < 2e-5 * truth.norm()


def test_a_kernel_that_was_cut_short_is_built_again(tmp_path):
    source = "int answer(void) { return 42; }"
    if not compiler.compile_c(source):
        pytest.skip("no C compiler")
    (kept,) = tmp_path.rglob("*.so")
    kept.write_bytes((whole := kept.read_bytes())[: len(whole) // 2])
    assert compiler.compile_c(source).answer() == 42 and kept.read_bytes() == whole
