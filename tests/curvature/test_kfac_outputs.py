"""What models return, what torch.nn.utils makes of them, and why KFAC may see no layer."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from oracles import Net, gradients, linear_factors, measured_factors, mlp, raw_step, step
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ocar_repro import KFAC

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # TorchScript, and the old weight_norm
]
CONTAINERS = {
    "dict": lambda z: {"hidden": 2 * z, "logits": z, "loss": z.sum()},
    "one entry": lambda z: {"scores": z, "loss": z.sum(), "cache": None},
    "torchvision": lambda z: {"aux": 2 * z, "out": z},
    "attribute": lambda z: SimpleNamespace(logits=z),
    "named tuple": lambda z: namedtuple("Output", "features logits")(2 * z, z),
    "inception": lambda z: namedtuple("Output", "logits aux_logits none_logits")(
        z[:2], z[2:], None
    ),
    "list of dicts": lambda z: [{"logits": part} for part in z.split(2)],
    "generator": lambda z: (part for part in z.split(2)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_logits_are_found_in_a_model_s_output(container):
    model, x = mlp(3, 4, 3), torch.randn(5, 3)
    ours = measured_factors(model, lambda: CONTAINERS[container](model(x)), "0")
    assert_close(ours, linear_factors(model, x, model[0]))


@pytest.mark.parametrize(
    ("container", "message"),
    [
        (lambda z: {"start": z, "end": z}, r"one of \['start', 'end'\]"),
        (lambda z: (z.sum(), z), r"got \(\), \(5, 3\)"),
        (lambda z: (z, z[:, :2]), "once for each head"),
        (lambda z: (z, object()), "pass the logits alone"),
        (lambda z: "logits", "got a str"),
        (lambda z: [], "got nothing"),
        (lambda z: z * 1j, "complex"),
    ],
)
def test_an_output_without_clear_logits_is_refused(container, message):
    kfac = KFAC(model := mlp(3, 4, 3))
    with pytest.raises((TypeError, ValueError), match=message):
        kfac.update(container(model(torch.randn(5, 3))))


@pytest.mark.parametrize("ending", ["learnt temperature", "cosine", "mask that repeats rows"])
def test_whatever_follows_the_head(ending):
    finish = {
        "learnt temperature": lambda m, z: z / m.temperature,
        "cosine": lambda m, z: 16 * F.normalize(z),
        "mask that repeats rows": lambda m, z: z[:, None].clone() + torch.eye(3),
    }[ending]
    layers = {"head": nn.Linear(4, 3), "temperature": nn.Parameter(torch.tensor(0.3))}
    model, x = Net(lambda m, x: finish(m, m.head(x)), **layers), torch.randn(5, 4)
    ours = measured_factors(model, lambda: model(x), "head")
    assert_close(ours, linear_factors(model, x, model.head))


@pytest.mark.parametrize(
    ("width", "finish", "likelihood", "advice"),
    [
        (1, lambda z: z, "categorical", "'bernoulli'.*'gaussian'"),
        (1, lambda z: z.squeeze(1), "categorical", "'bernoulli'.*'gaussian'"),
        (1, lambda z: z[:, 0] / 2, "categorical", "'bernoulli'.*'gaussian'"),
        (1, lambda z: z.view(-1), "categorical", "'bernoulli'.*'gaussian'"),
        (1, lambda z: z.view(2, 3, 1), "categorical", "'bernoulli'.*'gaussian'"),
        (3, lambda z: z.sum(1, keepdim=True), "categorical", "'bernoulli'.*'gaussian'"),
        (3, lambda z: z.softmax(1), "categorical", "before it, with likelihood='categorical'"),
        (3, lambda z: z.softmax(1)[:, :2].float(), "categorical", "likelihood='categorical'"),
        (3, lambda z: z.sigmoid(), "categorical", "before it, with likelihood='bernoulli'"),
        (
            1,
            lambda z: z.sigmoid().squeeze(1),
            "bernoulli",
            "before it, with likelihood='bernoulli'",
        ),
        (3, F.logsigmoid, "bernoulli", "before it, with likelihood='bernoulli'"),
        (3, lambda z: z.log_softmax(1), "bernoulli", "before it, with likelihood='categorical'"),
    ],
)
def test_outputs_that_do_not_suit_the_likelihood_are_refused(width, finish, likelihood, advice):
    model, x = mlp(3, 4, width), torch.randn(6, 3)
    kfac = KFAC(model, likelihood=likelihood)
    with pytest.raises(ValueError, match=advice):
        kfac.update(finish(model(x)))
    assert not kfac.state_dict()["pending"]
    kfac.likelihood = "gaussian"  # a squared error suits anything
    kfac.update(finish(model(x)))


@pytest.mark.parametrize("cut", [lambda z: z[:, :1], lambda z: z[:, [2]] / 2, lambda z: z[0]])
def test_one_class_so_far_and_one_unbatched_sample_are_accepted(cut):
    model, x = mlp(3, 4, 3), torch.randn(1, 3)
    ours = measured_factors(model, lambda: cut(model(x)), "0")
    assert_close(ours, linear_factors(model, x, model[0], lambda z: cut(z).view(1, -1)))


def test_a_head_of_one_row_is_accepted_with_its_class_axis():
    model, x = mlp(3, 4, 1), torch.randn(5, 3)
    ours = measured_factors(model, lambda: model(x), "2", class_axis=1)
    assert_close(ours, linear_factors(model, x, model[2]))


@pytest.mark.parametrize("fisher", ["exact", "probe"])
@pytest.mark.parametrize("shape", [(4,), (2, 4), "convolution"])
def test_an_expert_that_gets_no_rows_is_skipped(shape, fisher):
    def make():
        return nn.Conv1d(2, 2, 1) if shape == "convolution" else nn.Linear(4, 4)

    def forward(m, x):
        idle = [m.idle(x[:0]), m.busy(x[:0])] if m.calls_idle else []
        return m.head(torch.cat([m.busy(x), *idle]).flatten(1)[:, :4].tanh())

    model = Net(forward, busy=make(), idle=make(), head=nn.Linear(4, 3), calls_idle=False)
    x = torch.randn(5, *((2, 4) if shape == "convolution" else shape))
    expected, model.calls_idle = step(model, x, fisher=fisher), True
    ours = step(model, x, fisher=fisher)
    assert not ours.pop("idle.weight").any() and not ours.pop("idle.bias").any()
    assert_close(ours, expected)


class Conv1D(nn.Module):
    """Stands in for the layer of that name in Hugging Face's GPT-2."""

    def __init__(self, linear):
        super().__init__()
        self.nf = linear.out_features
        self.weight = nn.Parameter(linear.weight.detach().T.clone().contiguous())
        self.bias = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize("frozen", [None, "weight", "bias"])
@pytest.mark.parametrize("widths", [(3, 5, 4), (4, 4, 4)])
def test_a_transposed_linear_takes_the_step_of_a_linear(widths, frozen):
    plain, x = mlp(*widths), torch.randn(2, 3, widths[0])
    model = nn.Sequential(Conv1D(plain[0]), nn.Tanh(), Conv1D(plain[2]))
    for layer in (plain[0], model[0]) if frozen else ():
        getattr(layer, frozen).requires_grad_(False)
    kfac = KFAC(model, fisher="exact")
    assert_close({name: g.t() for name, g in step(model, x, kfac).items()}, step(plain, x))
    KFAC(model).load_state_dict(kfac.state_dict())


def tiny_transformer(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 1}
    sizes |= {"intermediate_size": 8, "pad_token_id": 0, "initializer_range": 0.3}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)).double().eval()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("GPT2LMHeadModel", "transformer.h.0.attn.c_attn"),
        ("LlamaForCausalLM", "model.layers.0.self_attn.v_proj"),
        ("BertForMaskedLM", "bert.encoder.layer.0.attention.self.value"),
        ("BertForSequenceClassification", "bert.encoder.layer.1.attention.self.query"),
        ("GPT2ForSequenceClassification", "transformer.h.1.mlp.c_fc"),
    ],
)
def test_hugging_face_models_padded_and_not(name, layer):
    model, tokens = tiny_transformer(name), torch.randint(1, 6, (2, 4))
    padded = F.pad(tokens, (0, 6))
    truth = linear_factors(model, tokens, model.get_submodule(layer), lambda output: output.logits)
    close = {"rtol": 1e-4, "atol": 1e-7}  # Llama normalises in float32
    assert_close(measured_factors(model, lambda: model(tokens), layer), truth, **close)
    mask = padded != 0
    ours = measured_factors(model, lambda: model(padded, attention_mask=mask), layer, mask)
    assert_close(ours, truth, **close)


WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "pruned weight": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "pruned bias": lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("when", ["before", "in mid-training"])
def test_a_wrapped_layer_keeps_its_raw_gradient_and_the_rest_are_preconditioned(wrapper, when):
    model, x = mlp(3, 4, 3), torch.randn(5, 3)
    kfac = KFAC(model, fisher="exact", ema=1)
    if when != "before":
        step(model, x, kfac)
    WRAPPERS[wrapper](model[0])
    before = copy.deepcopy(model.state_dict())
    kfac.load_state_dict(kfac.state_dict())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.eval()  # holds a spectral norm's iteration still
    ours, raw = step(model, x, kfac), raw_step(model, x)
    unchanged = [name for name in raw if torch.equal(ours[name], raw[name])]
    assert set(raw) - set(unchanged) == {"2.weight", "2.bias"}
    assert "raw gradient: " + ", ".join(unchanged) in repr(kfac)
    stored = kfac.state_dict()["curvature"]["2"]
    assert_close((stored["G"][0], stored["A"][0]), linear_factors(model, x, model[2]))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_that_is_wrapped_throughout_is_refused(wrapper):
    kfac = KFAC(model := WRAPPERS[wrapper](nn.Linear(3, 4)))
    with pytest.raises(ValueError, match=r"torch\.nn\.utils"):
        kfac.update(model(torch.randn(5, 3)))


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    model, x = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 4)), torch.randint(7, (5,))
    expected, model[0].sparse = step(model, x), True
    ours = step(model, x)
    assert ours["0.weight"].is_sparse
    assert_close({name: g.to_dense() for name, g in ours.items()}, expected)


def test_a_covered_layer_s_sparse_gradient_is_preconditioned():
    model, x, steps = nn.Linear(3, 4, bias=False), torch.randn(5, 3), []
    for sparse in (False, True):
        model.zero_grad()
        kfac = KFAC(model)
        kfac.update(model(x))
        F.embedding(torch.tensor([1, 1, 3]), model.weight, sparse=sparse).sin().sum().backward()
        kfac.precondition()
        steps.append(gradients(model))
    assert_close(*steps)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input_is_its_dense_twin(layout):
    model, x = mlp(3, 4, 3), torch.randn(5, 3).relu()
    assert_close(step(model, x.to_sparse(layout=layout)), step(model, x))


def test_a_nested_input_is_refused():
    kfac = KFAC(model := mlp(3, 4))
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    with pytest.raises(ValueError, match="nested tensors"):
        kfac.update(model(x).values())


def tied():
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    return Net(lambda m, x: m.body(x.argmax(1)), body=model)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: nn.Sequential(nn.LayerNorm(3), nn.PReLU()), r"train \(LayerNorm, PReLU\)"),
        (lambda: nn.Sequential(mlp(3, 3).requires_grad_(False), nn.PReLU()), "all frozen"),
        (lambda: mlp(3, 3).requires_grad_(False), "the whole model is frozen"),
        (tied, "share their weights"),
        (lambda: Net(lambda m, x: F.linear(x, m.a.weight), a=nn.Linear(3, 3)), r"layer\(x\)"),
        (lambda: Net(lambda m, x: m.a.forward(x), a=nn.Linear(3, 3)), r"layer\(x\)"),
        (lambda: Net(lambda m, x: copy.deepcopy(m.a)(x), a=nn.Linear(3, 3)), "a copy of this"),
        (lambda: Net(lambda m, x: m.b(x), a=nn.Linear(3, 3), b=nn.PReLU()), "lies behind them"),
        (lambda: nn.Sequential(torch.jit.script(nn.Linear(3, 3))), "TorchScript"),
        (lambda: torch.jit.script(nn.Linear(3, 3)), "TorchScript"),
        (
            lambda: Net(
                lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True), a=mlp(3, 3)
            ),
            "use_reentrant=False",
        ),
    ],
)
def test_when_no_call_was_seen_the_error_gives_the_reason(model, reason):
    model = model()
    with pytest.raises((TypeError, ValueError), match=reason) as caught:
        step(model, torch.randn(5, 3))
    assert "before the forward pass" not in str(caught.value) and "\n" not in str(caught.value)


def test_sizes_past_the_limits_are_refused():
    model = mlp(1, 1, 65_537)
    for options, message in [({"max_factor_size": 10**9}, "side 65,537"), ({}, "65,537 backward")]:
        with pytest.raises(ValueError, match=message):
            step(model, torch.randn(2, 1), **options)
