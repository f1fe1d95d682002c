"""A prediction for each token or pixel: its Fisher, its class axis and its padding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Attention, Net, dense_solve, flat, gradients, linear_factors, measured_factors
from tape import TapeCapture
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from ocar_repro import KFAC
from ocar_repro._gpu.graphs import Graphs

pytestmark = pytest.mark.usefixtures("float64")


def segmenter(classes=4):
    return nn.Sequential(nn.Conv2d(3, classes, 1), nn.Upsample(scale_factor=4, mode="bilinear"))


def last(z):
    return z.movedim(1, -1)


def channels_last_norm(width):
    return Net(lambda m, h: m.norm(h.mT).mT, norm=nn.BatchNorm1d(width).eval())


MIXERS = {
    "tanh": lambda width: nn.Tanh(),
    "relu": lambda width: nn.ReLU(),
    "attention": Attention,
    "running sum": lambda width: Net(lambda m, h: h.cumsum(1).sin()),
    "mean": lambda width: Net(lambda m, h: h + h.mean(1, keepdim=True).tanh()),
    "recurrent": lambda w: Net(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(w, w, batch_first=True)),
    "frozen norm": channels_last_norm,
}
# How the logits are handed over, and their class axis.
FORMS = {
    "as they are": (lambda z: z, None),
    "classes second": (lambda z: z.mT, 1),
    "classes first": (lambda z: z.movedim(-1, 0), 0),
    "two axes of positions": (lambda z: z[:, None], None),
    "image": (lambda z: z.mT[..., None], -3),
    "flat": (lambda z: z.reshape(-1, z.shape[-1]), None),
    "picked": (lambda z: z[torch.ones(z.shape[:2], dtype=torch.bool)], None),
    "list": (lambda z: list(z.split(1)), None),
    "dict": (lambda z: {"logits": z, "loss": z.sum()}, None),
}


@st.composite
def token_models(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    samples, positions, inputs, width, classes = (
        draw(st.integers(*bounds)) for bounds in [(1, 3), (1, 4), (1, 3), (2, 4), (2, 4)]
    )
    mixers = [
        MIXERS[name](width) for name in draw(st.lists(st.sampled_from(list(MIXERS)), max_size=2))
    ]
    first, head = nn.Linear(inputs, width, draw(st.booleans())), nn.Linear(width, classes)
    return nn.Sequential(first, *mixers, head), torch.randn(samples, positions, inputs)


@settings(max_examples=60)
@given(
    token_models(),
    st.sampled_from(list(FORMS)),
    st.sampled_from(["categorical", "gaussian", "bernoulli"]),
)
def test_the_step_is_the_dense_one_for_any_model_and_form_of_output(case, form, likelihood):
    (model, x), (arrange, axis) = case, FORMS[form]
    kfac, z = KFAC(model, 0.01, "exact", likelihood=likelihood), model(x)
    kfac.update(arrange(z), class_axis=axis)
    z.sin().sum().backward()
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    raw = [flat(layer, [p.grad.clone() for p in layer.parameters()]) for layer in layers]
    kfac.precondition()
    for layer, gradient in zip(layers, raw, strict=True):
        G, A = linear_factors(model, x, layer, likelihood=likelihood)
        if min(G.trace(), A.trace()) > 1e-12:
            ours = flat(layer, [p.grad for p in layer.parameters()])
            assert_close(ours, dense_solve(G, A, gradient, 0.01))


@settings(max_examples=8)
@given(token_models(), st.sampled_from(list(FORMS)))
def test_probes_average_to_the_dense_factor(case, form):
    (model, x), (arrange, axis) = case, FORMS[form]
    options = {"repeats": 100, "class_axis": axis, "fisher": "probe"}
    G, _ = measured_factors(model, lambda: arrange(model(x)), "0", **options)
    true_G, _ = linear_factors(model, x, model[0])
    assert (G - true_G).norm() <= 0.35 * true_G.norm()


@pytest.mark.parametrize(("fisher", "repeats"), [("exact", 1), ("probe", 60)])
@pytest.mark.parametrize("form", ["axis", "moved", "flat"])
def test_an_upsampling_head_with_more_pixels_than_passes(form, fisher, repeats):
    model, x = segmenter(), torch.randn(2, 3, 3, 2)
    arrange = {"axis": lambda z: z, "moved": last, "flat": lambda z: last(z).reshape(-1, 4)}[form]
    options = {"class_axis": 1 if form == "axis" else None, "fisher": fisher, "repeats": repeats}
    G, A = measured_factors(model, lambda: arrange(model(x)), "0", **options)
    true_G, true_A = linear_factors(model, x, model[0], last)
    assert (G - true_G).norm() < 0.2 * true_G.norm()
    assert_close(A, true_A)


@pytest.mark.parametrize(("classes", "passes"), [(4, 256), (300, 300)])
def test_exact_takes_a_bounded_number_of_passes(classes, passes):
    model, seen = segmenter(classes), []
    kfac, hidden = KFAC(model, fisher="exact"), model[0](torch.randn(1, 3, 3, 3))
    z = model[1](hidden)
    z.register_hook(lambda _: seen.append(1))
    kfac.update(z, class_axis=1)
    assert len(seen) == passes


def test_signs_differ_between_positions_and_are_shared_between_samples():
    model, sent = nn.Sequential(nn.Linear(2, 40), nn.Tanh()), []
    kfac, z = KFAC(model, likelihood="gaussian"), model(torch.randn(2, 5, 2))
    z.register_hook(sent.append)
    kfac.update(z)
    ((one, two),) = sent
    assert torch.equal(one, two) and (one.abs() == 1).all() and torch.linalg.matrix_rank(one) == 5


@pytest.mark.parametrize(
    "how", ["sequence first", "flattened before the head", "one", "lengths", "packed", "stacked"]
)
def test_positions_are_found_wherever_they_lie(how):
    forward = {
        "sequence first": lambda m, x: m.head(m.rnn(m.first(x))[0]),
        "flattened before the head": lambda m, x: m.head(
            m.rnn(m.first(x))[0].flatten(0, 1).tanh()
        ).log_softmax(1),
        "one": lambda m, x: m.head(m.rnn(m.first(x[:1]))[0])[0],
        "packed": lambda m, x: m.head(m.rnn(pack_padded_sequence(m.first(x), [4] * 3, True))[0][0]),
        "stacked": lambda m, x: torch.stack(m.head(m.rnn(m.first(x))[0]).unbind(1)),
        "lengths": lambda m, x: m.head(m.rnn(m.first(x))[0]),
    }[how]
    rnn = nn.RNN(3, 3, batch_first=how != "sequence first")
    model, x = (
        Net(forward, first=nn.Linear(2, 3), rnn=rnn, head=nn.Linear(3, 4)),
        torch.randn(3, 4, 2),
    )

    def outputs():
        z = model(x)
        return [z[:, :1], z[:, 1:]] if how == "lengths" else z

    assert_close(measured_factors(model, outputs, "first"), linear_factors(model, x, model.first))


@pytest.mark.parametrize("pooling", ["mean", "first", "last real", "flat", "state", "last state"])
def test_a_classifier_of_sequences_shares_one_vector_of_signs(pooling):
    pool = {
        "mean": lambda m, h: h.mean(1),
        "first": lambda m, h: h[:, 0],
        "last real": lambda m, h: h[range(5), [0, 1, 2, 2, 1]],
        "flat": lambda m, h: h.flatten(1)[:, :4],
        "state": lambda m, h: m.rnn(h)[1].view(-1, 4),
        "last state": lambda m, h: m.rnn(h)[1][-1],
    }[pooling]
    layers = {"a": nn.Linear(2, 4), "rnn": nn.GRU(4, 4, batch_first=True), "b": nn.Linear(4, 30)}
    model, sent = Net(lambda m, x: m.b(pool(m, m.a(x))).tanh(), **layers), []
    kfac, z = KFAC(model, likelihood="gaussian", seed=7), model(torch.randn(5, 3, 2))
    z.register_hook(sent.append)
    kfac.update(z)
    signs = 2.0 * torch.randint(2, (30,), generator=torch.Generator().manual_seed(7)) - 1
    assert torch.equal(sent[0], signs.expand(5, 30))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (segmenter, (2, 3, 2, 2)),
        (segmenter, (4, 3, 1, 1)),  # every axis has length 4
        (lambda: nn.Sequential(nn.Conv2d(3, 5, 1), nn.ConvTranspose2d(5, 4, 2)), (2, 3, 3, 3)),
        (lambda: nn.Sequential(nn.Conv1d(3, 4, 1), nn.LogSoftmax(1)), (2, 3, 4)),
        (lambda: nn.Conv3d(3, 4, 1), (2, 3, 2, 2, 2)),
        (lambda: Net(lambda m, x: m.a(x).mT / 2, a=nn.Linear(3, 4)), (2, 4, 3)),
        (lambda: Net(lambda m, x: m.a(x).mT.unflatten(2, (2, 4)), a=nn.Linear(3, 4)), (2, 8, 3)),
    ],
)
def test_classes_that_are_not_last_need_their_axis(model, shape):
    model, x = model(), torch.randn(shape)
    kfac = KFAC(model, seed=0)
    with pytest.raises(ValueError, match="give class_axis"):
        kfac.update(model(x))
    with pytest.raises(ValueError, match="class_axis=5 is no axis"):
        kfac.update(model(x), class_axis=5)
    given, moved = KFAC(model, seed=0), kfac
    given.update(model(x), class_axis=1), moved.update(last(model(x)))
    assert_close(given.state_dict()["pending"], moved.state_dict()["pending"])


def test_a_softmax_over_positions_can_be_asked_for():
    model, x = nn.Conv1d(3, 2, 1), torch.randn(2, 3, 5)
    ours = measured_factors(model, lambda: model(x), "", class_axis=-1)
    assert_close(ours, linear_factors(model, x, model))


class Tagger(nn.Module):
    """Token 0 is padding. The ReLU is narrow, so that some real rows get no gradient."""

    def __init__(self, ending="tokens"):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(9, 3), Attention(3)
        self.hidden, self.head, self.ending = nn.Linear(3, 2), nn.Linear(2, 3), ending

    def forward(self, tokens):
        h = self.attention(self.embedding(tokens), tokens == 0)
        if self.ending == "sequence first inside":
            h = self.hidden(h.transpose(0, 1)).relu().transpose(0, 1)
        else:
            h = self.hidden(h).relu()
        if self.ending == "tokens":
            return self.head(h)
        first = (tokens != 0).int().argmax(1)
        return self.head(h[range(len(h)), first])


def token_step(model, tokens, update, steps=1, **options):
    kfac = KFAC(model, 0.01, **{"fisher": "exact", "seed": 0} | options)
    for _ in range(steps):
        model.zero_grad()
        z, real = model(tokens), tokens != 0
        update(kfac, z, real)
        (z[real] if z.shape[:2] == real.shape else z).sin().mean().backward()
        kfac.precondition()
    return gradients(model)


def unmasked(kfac, z, real):
    kfac.update(z)


def masked(kfac, z, real):
    kfac.update(z, real)


@settings(max_examples=24)
@given(
    st.sampled_from(["tokens", "one for each sequence", "sequence first inside"]),
    st.sampled_from(["exact", "probe"]),
    st.sampled_from([(0, 12), (5, 0), (0, 1)]),
    st.sampled_from([torch.bool, torch.int64, torch.float32]),
    st.integers(0, 99),
)
def test_the_mask_as_weights_gives_the_unpadded_steps(ending, fisher, padding, dtype, seed):
    torch.manual_seed(seed)
    model, tokens = Tagger(ending), torch.randint(1, 9, (5, 4))
    options = {"fisher": fisher, "steps": 2}
    ours = token_step(
        model, F.pad(tokens, padding), lambda k, z, real: k.update(z, real.to(dtype)), **options
    )
    assert_close(ours, token_step(model, tokens, unmasked, **options))


WAYS = {
    "flat": lambda k, z, real: k.update(z.flatten(0, 1), real.flatten()),
    "picked": lambda k, z, real: k.update(z[real]),
    "flat and picked": lambda k, z, real: k.update(z.flatten(0, 1)[real.flatten()]),
    "sliced": lambda k, z, real: k.update(z[:, :4]),
    "classes second": lambda k, z, real: k.update(z.mT, real, class_axis=1),
    "filled": lambda k, z, real: k.update(z.masked_fill(~real[..., None], -torch.inf), real),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layer", ["linear", "convolution"])
def test_other_ways_to_mask_give_it_too(way, layer):
    middle = nn.Linear(3, 4)
    if layer == "convolution":
        middle = Net(lambda m, h: m.conv(h.mT).mT, conv=nn.Conv1d(3, 4, 1))
    model = nn.Sequential(nn.Embedding(9, 3), middle, nn.Tanh(), nn.Linear(4, 3))
    tokens = torch.randint(1, 9, (5, 4))
    ours = token_step(model, F.pad(tokens, (0, 12)), WAYS[way])
    assert_close(ours, token_step(model, tokens, unmasked))


def test_sequences_of_several_lengths_are_their_separate_passes():
    model, tokens = Tagger(), torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [0, 0, 0, 7]])

    def apart(kfac, z, real):
        for row in tokens:
            kfac.update(model(row[row != 0][None]))

    assert_close(token_step(model, tokens, masked), token_step(model, tokens, apart))


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_one_squeezed_number_for_each_token(likelihood):
    body = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    model, tokens = Net(lambda m, x: m.body(x).squeeze(-1), body=body), torch.randint(1, 9, (5, 4))
    ours = token_step(model, F.pad(tokens, (0, 3)), masked, likelihood=likelihood)
    assert_close(ours, token_step(model, tokens, unmasked, likelihood=likelihood))


def test_a_masked_prompt_that_is_attended_to_stays_in_the_factors():
    model, x = nn.Sequential(Attention(3), nn.Linear(3, 4)), torch.randn(2, 5, 3)
    answer = (torch.arange(5) >= 3).expand(2, 5)
    ours = measured_factors(model, lambda: model(x), "0.value", answer)
    assert_close(ours, linear_factors(model, x, model[0].value, lambda z: z[:, 3:]))


@pytest.mark.parametrize("layer", ["encoder", "expert", "sequence_first"])
def test_padding_is_found_in_layers_that_the_mask_does_not_describe(layer):
    def forward(m, pair):
        source, target = pair
        context = (m.encoder(m.embedding(source)).tanh() * (source != 0)[..., None]).sum(1)
        h = m.sequence_first(m.embedding(target).transpose(0, 1)).transpose(0, 1).flatten(0, 1)
        even = (target.flatten() % 2 == 0).nonzero()[:, 0]
        h = h.index_add(0, even, m.expert(h[even])).view(*target.shape, 3)
        return (h + context[:, None]).tanh()

    layers = {name: nn.Linear(3, 3) for name in ("encoder", "expert", "sequence_first")}
    model = Net(forward, embedding=nn.Embedding(9, 3), **layers)
    source = torch.tensor([[1, 2, 3], [4, 0, 0], [5, 6, 0], [7, 0, 0]])
    target = torch.randint(1, 9, (4, 2))
    padded = F.pad(source, (0, 1)), F.pad(target, (0, 2))  # every axis has length 4
    ours = measured_factors(model, lambda: model(padded), layer, padded[1] != 0)
    G, A = linear_factors(model, (source, target), getattr(model, layer))
    if layer == "encoder":
        a = F.pad(model.embedding(source[source != 0]), (0, 1), value=1.0).detach()
        G, A = G * source.numel() / len(a), a.T @ a / target.numel()
    assert_close(ours, (G, A))


def test_an_ignored_border_of_an_image_is_a_crop():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Upsample(scale_factor=2)),
        torch.randn(2, 3, 4, 4),
    )
    padded, real = F.pad(x, (0, 4), value=9), F.pad(torch.ones(2, 4, 4), (0, 4))
    ours = measured_factors(model, lambda: model(padded), "0", real, class_axis=1)
    assert_close(ours, measured_factors(model, lambda: model(x), "0", class_axis=1))


def test_a_batch_of_nothing_but_padding_changes_no_factor():
    model, tokens = Tagger(), torch.randint(1, 9, (5, 4))
    kfac = KFAC(model)
    kfac.update(model(tokens)), kfac.precondition()
    before = copy.deepcopy(kfac.state_dict()["curvature"])
    kfac.update(model(tokens), torch.zeros(5, 4)), kfac.precondition()
    assert_close(kfac.state_dict()["curvature"], before)


@pytest.mark.parametrize("fisher", ["exact", "probe"])
def test_a_padded_step_replays_as_a_graph(fisher):
    def train(capture):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 3), Attention(3), nn.Linear(3, 2))
        kfac = KFAC(model, 0.1, fisher, check_finite=False)

        def step(x, real):
            kfac.update(z := model(x), real)
            (loss := (z.sin() * real[..., None]).mean()).backward()
            kfac.precondition()
            for p in model.parameters():
                p.data.sub_(p.grad, alpha=0.1)
                p.grad = None
            return loss.detach()

        graphs = Graphs(torch.device("cpu"), capture) if capture else None
        for _ in range(5):
            batch = torch.randn(2, 3, 2), torch.rand(2, 3) < 0.7
            graphs(step, *batch) if graphs else step(*batch)
        assert not graphs or graphs.replays
        return model.state_dict()

    assert_close(train(TapeCapture(torch.device("cpu"))), train(None), rtol=0, atol=0)
