"""Networks that resist being copied, averaged or cut: each learns as its plain twin does."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSequenceClassification

from ocar_repro import OnlineLearner, run
from ocar_repro._build.own_network import has_finite_weights, split_off_head
from ocar_repro._data.text import pack_tokens
from ocar_repro._methods.predictors.ema import update_ema
from ocar_repro._nn.networks import copy_of
from ocar_repro._online.text import FromTokens

pytestmark = pytest.mark.usefixtures("one_thread")
Y = torch.arange(40) % 4
X = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(8)[Y]
METHODS = ["ocar-max", "ocar-auto", "er-mkd", "mir", "derpp"]


def outcome(build, method, x=X, **settings):
    "The probabilities, and the parameters of the user's module."
    torch.manual_seed(0)
    model = build()
    learner = OnlineLearner(model, method, memory_size=20, passes=1, **settings)
    learner.observe(x, Y)
    return learner.predict_proba(x), [p for p in model.parameters() if p.requires_grad]


class Block(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.linear = linear = nn.Linear(8, 6)
        self.norm = norm = nn.BatchNorm1d(6)
        self.head = head = nn.Linear(6, 4)
        self.seen = {}
        bound = self.plain
        if way == "hook":
            norm.register_forward_hook(lambda _, __, y: self.seen.update(norm=y))
        self.paths = [
            {
                "plain": self.plain,
                "self": lambda x: self.head(self.norm(self.linear(x))),
                "layers": lambda x: self.head(norm(linear(x))),
                "default": lambda x, owner=self: owner.plain(x),
                "method": lambda x: bound(x),
                "hook": self.hooked,
                "head": lambda x: head(norm(linear(x))),
            }[way]
        ]

    def plain(self, x):
        return self.head(self.norm(self.linear(x)))

    def hooked(self, x):
        self.norm(self.linear(x))
        return self.head(self.seen["norm"])

    def forward(self, x):
        return self.paths[0](x)


@pytest.mark.parametrize("way", ["self", "layers", "default", "method", "hook", "head"])
def test_a_closure_over_the_network_follows_its_copies(way):
    assert_close(
        outcome(lambda: Block(way), "ocar-max"), outcome(lambda: Block("plain"), "ocar-max")
    )


def test_a_copy_of_the_learner_takes_its_closures_along():
    learner = OnlineLearner(Block("self"), "ocar-auto")
    learner.observe(X, Y)
    before = learner.predict_proba(X)
    twin = copy.deepcopy(learner)
    twin.observe(X, 3 - Y)
    assert torch.equal(learner.predict_proba(X), before)
    learner.observe(X, 3 - Y)
    assert torch.equal(learner.predict_proba(X), twin.predict_proba(X))


@pytest.mark.parametrize("use", [lambda layer, x: layer(x), lambda layer, x: x @ layer.weight])
def test_a_network_whose_copy_uses_the_original_is_refused(use):
    outside = []

    class Leaky(nn.Sequential):
        def forward(self, x):
            return self[1](use(outside[0], x))

    model = Leaky(nn.Linear(8, 8), nn.Linear(8, 4))
    outside.append(model[0])
    with pytest.raises(ValueError, match=r"a copy of the network still uses the original's 0\."):
        OnlineLearner(model).observe(X, Y)


def test_a_network_that_cannot_be_copied_is_refused():
    model = nn.Linear(8, 4)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"must allow copy\.deepcopy.*lock"):
        OnlineLearner(model).observe(X, Y)


class Masked(nn.Module):
    def __init__(self, fill, kind):
        super().__init__()
        self.embed = nn.Linear(2, 6)
        self.head = nn.Linear(6, 4)
        mask = torch.full((4, 4), fill).triu(1)
        if kind == "frozen":
            self.mask = nn.Parameter(mask, requires_grad=False)
        else:
            self.register_buffer("mask", mask, persistent=kind == "buffer")

    def forward(self, x):
        h = self.embed(x.view(-1, 4, 2))
        return self.head(((h @ h.mT + self.mask).softmax(-1) @ h).mean(1))


@pytest.mark.parametrize("kind", ["buffer", "unsaved buffer", "frozen"])
@pytest.mark.parametrize("method", METHODS[:3])
def test_an_infinite_mask_is_a_constant(method, kind, tmp_path):
    finite, infinite = (outcome(lambda f=f: Masked(f, kind), method) for f in (-1e9, -torch.inf))
    assert_close(infinite, finite)
    learner = OnlineLearner(Masked(-torch.inf, kind), method)
    learner.observe(X[:10], Y[:10])
    learner.save(tmp_path / "learner.pt")
    loaded = OnlineLearner.load(tmp_path / "learner.pt", Masked(-torch.inf, kind))
    assert_close(loaded.predict_proba(X), learner.predict_proba(X))


@pytest.mark.parametrize("name", ["weight", "running_var"])
def test_what_trains_is_still_checked(name):
    norm = nn.BatchNorm1d(2)
    assert has_finite_weights(norm)
    getattr(norm, name).data[0] = torch.inf
    assert not has_finite_weights(norm)


def test_the_ema_moves_tied_weights_once_and_follows_buffers_that_are_replaced():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].weight = nn.init.zeros_(model[0].weight)
    buffers = {"unset": None, "cache": torch.zeros(1), "highest": torch.tensor(-torch.inf)}
    for name, value in buffers.items():
        model.register_buffer(name, value)
    average = copy_of(model)
    nn.init.ones_(model[0].weight)
    model.unset, model.cache, model.highest = torch.ones(2), torch.ones(3), torch.tensor(7.0)
    update_ema(average, model, rate=0.5, batches=100)
    assert average[1].weight == 0.5
    assert_close(dict(average.named_buffers()), dict(model.named_buffers()))


class Shifting(nn.Sequential):
    def __init__(self, in_place):
        super().__init__(nn.Flatten(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4))
        self.in_place = in_place

    def forward(self, x):
        return super().forward(x.sub_(0.5) if self.in_place else x - 0.5)


@pytest.mark.parametrize("shape", [(8,), (1, 2, 4)])
@pytest.mark.parametrize(("method", "freeze"), [*((m, False) for m in METHODS), ("er", True)])
def test_a_network_may_write_to_its_input(method, freeze, shape):
    x = X.view(-1, *shape).clone()
    twins = (outcome(lambda p=p: Shifting(p), method, x, freeze=freeze) for p in (False, True))
    assert_close(*twins, rtol=0, atol=0)
    assert torch.equal(x.flatten(1), X)


class Centred(nn.Linear):
    def __init__(self, assigns):
        super().__init__(8, 8)
        self.assigns = assigns
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training and self.assigns:
            self.mean = self.mean.lerp(x.mean(0), 0.1)
        elif self.training:
            self.mean.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.mean)


@pytest.mark.parametrize("method", [*METHODS, "a run"])
def test_an_assigned_buffer_reaches_the_user_s_module(method):
    states = []
    for assigns in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(Centred(assigns), nn.Linear(8, 4))
        if method == "a run":
            options = {"quiet": True, "no_probe": True, "eval": "tasks", "device": "cpu"}
            run(data=(X, Y), network=lambda _, own=model: own, method="er", **options)
        else:
            OnlineLearner(model, method, passes=1).observe(X, Y)
        states.append(model.state_dict())
    assert states[0]["0.mean"].any()
    assert_close(*states, rtol=0, atol=0)


class Pooling(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embed = nn.Linear(2, 6)
        self.head = nn.Linear(6, 4)
        self.pool = pool

    def forward(self, x):
        return self.pool(self.head(self.embed(x.view(-1, 4, 2)).tanh()))


@pytest.mark.parametrize("pool", [lambda z: z[:, -1], lambda z: z.mean(1)])
def test_a_head_at_each_position_is_moved_behind_the_pooling(pool):
    model = Pooling(pool)
    split = split_off_head(model, torch.zeros(2, 8), 4)
    assert split.features(X).shape == (40, 6)
    assert_close(split(X), model(X))


@pytest.mark.parametrize("pool", [lambda z: z.amax(1), lambda z: z.sum(1)])
def test_other_pooling_is_refused_without_blaming_a_softmax(pool):
    with pytest.raises(ValueError, match=r"must end in an nn\.Linear") as refusal:
        split_off_head(Pooling(pool), torch.zeros(2, 8), 4)
    assert "softmax" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_keeps_its_own_logits_and_learns(kind, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 20, "max_position_embeddings": 8, "intermediate_size": 16}
    tokens = {"pad_token_id": 19, "bos_token_id": 19, "eos_token_id": 19}
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model(kind, **sizes, **tokens)
    ).eval()
    texts = [[3, 4, 5], [6, 7], [8]]
    example = torch.zeros(2, 3, 8, dtype=torch.long)
    split = split_off_head(FromTokens(model), example, 2).eval()
    own = torch.cat([model(torch.tensor([text])).logits for text in texts])
    assert_close(split(pack_tokens({"input_ids": texts}, 8)), own)

    learner = OnlineLearner(model, "ocar-auto")
    learner.observe({"input_ids": texts * 30}, [0, 1, 2] * 30)
    learner.save(tmp_path / "learner.pt")
    loaded = OnlineLearner.load(tmp_path / "learner.pt", model)
    assert loaded.predict({"input_ids": texts}).tolist() == [0, 1, 2]
