"""KFAC in the user's loop: other passes, precision, copies, state and mistakes."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import Net, factors, gradients, labels_for, mlp, raw_step, step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ocar_repro import KFAC, OCAROptimizer


@pytest.fixture
def model():
    return mlp(3, 4, 3)


@pytest.fixture
def x():
    return torch.randn(6, 3)


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_update_leaves_gradients_and_the_global_generator_alone(model, x):
    raw, kfac = raw_step(model, x), KFAC(model)
    random = torch.get_rng_state()
    kfac.update(model(x))
    assert_close(gradients(model), raw, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_other_passes_do_not_enter_the_factors(model, x):
    expected, kfac = step(model, x), KFAC(model, fisher="exact")
    model.zero_grad()
    teacher = model(10 * x)
    logits = model(x)
    scored = model(torch.randn(50, 3))
    with torch.inference_mode():
        model.eval()(x + 1)
    kfac.update(logits)
    F.cross_entropy(logits, labels_for(logits)).backward()
    kfac.precondition()
    assert teacher.requires_grad and scored.requires_grad
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("ending", ["dropped", "backward", "no_grad"])
def test_no_activation_outlives_its_graph(model, ending):
    kfac, x = KFAC(model), torch.randn(6, 3)
    with torch.set_grad_enabled(ending != "no_grad"):
        hidden = model[:2](x)
        storage, logits = weakref.ref(hidden.untyped_storage()), model[2](hidden)
    if ending == "backward":
        kfac.update(logits)
        logits.sum().backward()
    del hidden
    if ending == "dropped":
        assert storage() is not None
        del logits
    assert storage() is None


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_grad_scaler(model, x, dtype, inside):
    expected, kfac = step(model, x, damping=0.1), KFAC(model, 0.1, "exact")
    sgd, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 256.0)
    sgd.zero_grad()
    with torch.autocast("cpu", dtype):
        logits = model(x)
        loss = F.cross_entropy(logits, labels_for(logits))
    with torch.autocast("cpu", dtype, enabled=inside):
        kfac.update(logits)
    scaler.scale(loss).backward()
    scaler.unscale_(sgd)
    kfac.precondition()
    assert factors(kfac, "0")[0].dtype == factors(kfac, "0")[1].dtype == torch.float32
    assert_close(gradients(model), expected, rtol=0.05, atol=0.01)


def test_an_overflowed_step_is_skipped_and_leaves_the_factors_right(model, x):
    before, clean, kfac = (
        copy.deepcopy(model),
        KFAC(model, fisher="exact"),
        KFAC(model, fisher="exact"),
    )
    step(model, x, clean)
    sgd, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**40)
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
    kfac.update(logits)
    scaler.scale(F.cross_entropy(logits.float(), labels_for(logits))).backward()
    kfac.precondition()
    scaler.step(sgd)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(factors(kfac, "0"), factors(clean, "0"), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_recomputed_and_compiled_models(model, x, wrapper):
    expected, kfac = step(model, x), KFAC(model, fisher="exact")
    if wrapper == "compile":
        wrapped = torch.compile(model, backend="aot_eager")
    else:
        wrapped = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=model)
    step(wrapped, x, kfac)
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("poison", ["nan input", "huge input", "negative weight"])
def test_a_non_finite_batch_raises_and_spoils_nothing(model, x, poison):
    kfac, twin = KFAC(model, fisher="exact"), KFAC(model, fisher="exact")
    step(model, x, kfac), step(model, x, twin)
    bad = x * {"nan input": torch.nan, "huge input": 1e30}.get(poison, 1)
    with pytest.raises(FloatingPointError, match="non-finite"):
        kfac.update(model(bad), -torch.ones(6) if poison == "negative weight" else None)
    assert_close(step(model, x + 1, kfac), step(model, x + 1, twin), rtol=0, atol=0)


def test_a_copied_or_saved_model_is_free_of_kfac(model, x):
    kfac, file = KFAC(model), io.BytesIO()
    step(model, x, kfac)
    torch.save(model, file)
    assert b"ocar_repro" not in file.getvalue()
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with pytest.raises(ValueError, match="passed through no"):
            kfac.update(twin(x))
        assert hooks(twin) == 0 and not twin[0]._forward_hooks_with_kwargs
        assert_close(step(twin, x), step(model, x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_copy_can_be_scripted_and_keeps_the_user_s_hooks(model, x):
    handle = model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    first, second = KFAC(model), KFAC(model)
    first.remove()
    twin = copy.deepcopy(model)
    assert hooks(twin) == 1 and torch.equal(twin(x), model(x))
    handle.remove()
    assert torch.equal(torch.jit.script(copy.deepcopy(model))(x), model(x))
    for _ in range(3):
        model, second = copy.deepcopy((model, second))
    assert hooks(model) == 3
    second.remove()
    assert torch.equal(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("how", ["state_dict", "pickle"])
def test_what_version_0_1_0_saved_goes_on_as_it_did_there(how):
    """The file holds a classifier in mid-step, and the two steps that 0.1.0 took next."""
    saved = torch.load(Path(__file__).parents[1] / "stored/kfac.pt", weights_only=False)
    model, kfac = saved["pair"]
    if how == "state_dict":
        model = copy.deepcopy(model)
        kfac = KFAC(model)
        kfac.load_state_dict(saved["state"])
    for x, expected in zip(saved["batches"], saved["steps"], strict=True):
        assert_close(step(model, x, kfac), expected)
    assert torch.equal(kfac.state_dict()["random"], saved["random"])


@pytest.mark.parametrize("how", ["state_dict", "mid-step state_dict", "deepcopy", "pickle"])
def test_restored_state_continues_exactly(model, x, how):
    kfac = KFAC(model, damping=0.05, ema=0.4, seed=3)
    step(model, x, kfac)
    if how == "mid-step state_dict":
        kfac.update(model(2 * x))
    if "state_dict" in how:
        file, twin = io.BytesIO(), copy.deepcopy(model)
        torch.save(kfac.state_dict(), file)
        restored = KFAC(twin)
        restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        pair = model, kfac
        twin, restored = (
            copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))
        )
    for shift in range(3):
        assert_close(step(twin, x + shift, restored), step(model, x + shift, kfac), rtol=0, atol=0)


def test_options_that_are_numpy_s_numbers_load_with_weights_only(model, x):
    kfac = KFAC(model, np.float32(0.5), np.str_("probe"), max_factor_size=np.int64(9))
    kfac.ema, kfac.check_finite = torch.tensor(0.25), np.bool_(True)
    step(model, x, kfac)
    torch.save(kfac.state_dict(), file := io.BytesIO())
    (restored := KFAC(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (restored.damping, restored.ema, restored.max_factor_size) == (0.5, 0.25, 9)


@pytest.mark.parametrize("holder", ["root", "child", "optimiser"])
@pytest.mark.parametrize("how", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_holds_its_own_kfac_is_copied_with_it(model, x, how, holder):
    def kfac_of(model):
        held = (model[1] if holder == "child" else model).held
        return held.kfac if holder == "optimiser" else held

    held = OCAROptimizer(model) if holder == "optimiser" else KFAC(model)
    (model[1] if holder == "child" else model).held = held
    step(model, x, kfac_of(model))
    twin = how(model)
    assert kfac_of(twin) is not kfac_of(model)
    assert_close(step(twin, 2 * x, kfac_of(twin)), step(model, 2 * x, kfac_of(model)))
    assert hooks(twin) == hooks(model)


def test_micro_batches_that_skip_layers_give_the_step_of_one_batch(float64):
    heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))
    model, x = nn.ModuleDict({"trunk": mlp(3, 4), "heads": heads}), torch.randn(12, 3)
    parts = [(0, x[:2]), (1, x[2:7]), (0, x[7:8]), (2, x[8:])]
    whole, accumulated = KFAC(model, fisher="exact"), KFAC(model, fisher="exact")
    outputs = [heads[task](model.trunk(rows)) for task, rows in parts]
    whole.update(outputs)
    for logits in outputs:
        accumulated.update(logits)
    assert_close(accumulated.factors(), whole.factors())


def test_blocks_that_were_compiled_before_the_kfac_are_refused_until_recompiled(x):
    blocks = [Net(lambda m, x: m.layer(x).tanh(), layer=nn.Linear(3, 3)) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(3, 3))
    expected = step(copy.deepcopy(model), x)
    torch.compiler.reset()
    for block in blocks:
        block.compile(backend="aot_eager")
    raw_step(model, x)
    kfac = KFAC(model, fisher="exact")
    with pytest.raises(ValueError, match=r"torch\.compile hides layer '0\.layer'"):
        step(model, x, kfac)
    torch.compiler.reset()
    assert_close(step(model, x, kfac), expected)


def test_state_is_a_snapshot(model, x):
    kfac = KFAC(model)
    step(model, x, kfac)
    kfac.update(model(x))
    state = kfac.state_dict()
    before = copy.deepcopy(state)
    step(model, 2 * x, kfac)
    for part in ("curvature", "pending"):
        assert_close(state[part], before[part], rtol=0, atol=0)


def test_the_wrong_state_is_refused(model, x):
    kfac = KFAC(model)
    step(model, x, kfac)
    state = kfac.state_dict()
    for other, wrong, message in [
        (mlp(7, 4, 3), state, r"factors of '0' are for 4 outputs and 4 inputs"),
        (mlp(3, 4), state, "no layer of this model"),
        (model, state | {"format": 3}, "format 2 or earlier, found 3"),
        (model, {"format": 1}, "incomplete"),
        (model, model.state_dict(), "expected a KFAC state"),
    ]:
        target = KFAC(other, damping=7.0)
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(wrong)
        assert target.damping == 7 and not target.state_dict()["curvature"]


def test_hooks_go_with_remove_or_with_the_object(model, x):
    kfac = KFAC(model)
    assert hooks(model) == 3
    kfac.remove(), kfac.remove()
    assert hooks(model) == 0
    with pytest.raises(RuntimeError, match="removed"):
        kfac.update(model(x))
    KFAC(model)
    gc.collect()
    assert hooks(model) == 0


def test_a_head_that_grew_since_the_last_update_keeps_its_raw_gradient(model, x):
    kfac = KFAC(model)
    step(model, x, kfac)
    model[2] = nn.Linear(4, 6)
    raw = raw_step(model, x)
    kfac.precondition()
    assert torch.equal(model[2].weight.grad, raw["2.weight"])
    assert not torch.equal(model[0].weight.grad, raw["0.weight"])


def test_sample_weights_cover_a_sample_s_positions(model):
    x, weights = torch.randn(2, 5, 3), torch.tensor([1.0, 3.0])
    short, full = KFAC(model), KFAC(model)
    short.update(model(x), weights), full.update(model(x), weights[:, None].expand(2, 5))
    assert_close(short.state_dict()["pending"], full.state_dict()["pending"])


@pytest.mark.parametrize(
    "option",
    [
        *[{"damping": value} for value in (0, torch.nan, "1e-3")],
        *[{"ema": 2}, {"fisher": "mc"}, {"likelihood": "x"}, {"max_factor_size": None}],
        *[{"seed": value} for value in (2**64, 0.5)],
    ],
)
def test_bad_options_are_named(model, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        KFAC(model, **option)
    assert hooks(model) == 0


def test_mistakes_in_the_loop_are_named(model, x):
    early = model(x)
    kfac = KFAC(model)
    with pytest.raises(TypeError, match="the model itself"):
        KFAC(model.parameters())
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"call update\(logits\) first"):
        kfac.precondition()
    with pytest.raises(ValueError, match="before the forward pass"):
        kfac.update(early)
    with pytest.raises(ValueError, match="no graph"):
        kfac.update(model(x).detach())
    with pytest.raises(ValueError, match="expected logits"):
        kfac.update(model(x).sum())
    with pytest.raises(ValueError, match=r"weights have shape \(4,\)"):
        kfac.update(model(x), torch.ones(4))
    (logits := model(x)).sum().backward()
    with pytest.raises(RuntimeError, match="before backward"):
        kfac.update(logits)
    model[2] = nn.Linear(4, 5)
    with pytest.raises(RuntimeError, match="repeat the forward pass"):
        kfac.update(model[2](model[:2](x)))
