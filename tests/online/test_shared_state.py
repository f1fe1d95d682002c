"""What a learner shares with the rest of a program: the global generator, and its own copies."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from ocar_repro import OnlineLearner, Replay, run
from ocar_repro._build.seeding import draws_nothing
from ocar_repro._methods.methods import METHODS

pytestmark = pytest.mark.usefixtures("one_thread")
Y = torch.arange(40) % 4
X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(6)[Y]
COPIERS = [copy.copy, copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))]
QUICK = {"gdumb": {"epochs": 2}, "er-lwf": {"teacher_every": 1}, "ocm": {"teacher_every": 1}}


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), *middle, nn.Linear(8, 4))


def learnt(model, method="ocar-max", x=X, **settings):
    learner = OnlineLearner(model, method, **settings)
    learner.observe(x, Y[: len(x)])
    return learner


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result()
        yield pool


def plain_method(setup, *, lr=0.1):
    return Replay(setup, lr)


@pytest.mark.parametrize(
    ("call", "dropout", "method"),
    [
        ("observe", 0, "ocar-max"),
        ("predict", 0.5, "ocar-max"),
        ("predict", 0.5, plain_method),
        ("save", 0.5, "ocar-max"),
    ],
)
def test_another_thread_keeps_its_own_random_numbers(call, dropout, method, other_thread, tmp_path):
    draws = []

    class Waiting(nn.Identity):
        def forward(self, x):
            draws.append(other_thread.submit(torch.rand, 1).result())
            return x

    learner = learnt(mlp(Waiting(), nn.Dropout(dropout)), method, X[:10])
    draws.clear()
    torch.manual_seed(7)
    arguments = {"observe": (X, Y), "predict": (X,), "save": (tmp_path / "learner.pt",)}
    for _ in range(2):
        getattr(learner, call)(*arguments[call])
    own = torch.Generator().manual_seed(7)
    assert len(draws) > 1 and draws == [torch.rand(1, generator=own) for _ in draws]


class Noisy(nn.Identity):
    def forward(self, x):
        return x + torch.randn_like(x)


def noisy_method(setup, *, lr=0.1):
    class Guessing(Replay):
        def class_scores(self, images):
            return super().class_scores(images) + torch.rand(len(images), 4)

    return Guessing(setup, lr, loss=lambda step: torch.rand(()) * step.logits.square().mean())


@pytest.mark.parametrize(
    ("layer", "method"),
    [(nn.Dropout, "ocar-max"), (nn.Dropout, "gdumb"), (Noisy, "er"), (nn.Tanh, noisy_method)],
)
def test_what_draws_follows_the_seed_among_threads_too(layer, method, other_thread):
    outcomes = []
    for seed in (1, 2):
        model = mlp(layer())
        before = torch.manual_seed(seed).get_state()
        outcomes.append(learnt(model, method, **QUICK.get(method, {})).predict_proba(X))
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*outcomes)


@pytest.mark.parametrize("method", METHODS)
def test_no_method_of_ours_draws_from_the_global_generator_or_shares_with_its_copy(
    method, other_thread
):
    images = torch.randint(256, (12, 3, 4, 4), dtype=torch.uint8)
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 4))
    before = torch.get_rng_state()
    settings = {"augment": True, "passes": 1} | QUICK.get(method, {})
    learner = learnt(model, method, images, **settings)
    outcomes = []
    for each in (copy.deepcopy(learner), learner):
        each.observe(images, 3 - Y[:12])
        outcomes.append(each.predict_proba(images))
    assert torch.equal(*outcomes) and torch.equal(torch.get_rng_state(), before)


def test_learners_with_dropout_learn_side_by_side_as_they_do_alone():
    models = [mlp(nn.Dropout()) for _ in range(4)]
    alone = learnt(models.pop()).predict_proba(X)
    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        for learner in pool.map(learnt, models):
            assert torch.equal(learner.predict_proba(X), alone)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "layer",
    [
        lambda p: nn.TransformerEncoderLayer(4, 2, 4, p),
        lambda p: nn.LSTM(4, 4, 2, dropout=p),
        nn.Dropout1d,
    ],
)
def test_a_draw_is_seen_without_being_made(layer, dropout):
    network, x = layer(dropout), torch.ones(2, 3, 4)
    before = torch.get_rng_state()
    assert draws_nothing(lambda: network(x)) == (dropout == 0)
    assert draws_nothing(lambda: network.eval()(x))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_made_while_a_thread_learns_has_whole_batches(copier):
    alone = learnt(mlp(), x=X[:10])
    steps = [alone.predict_proba(X)]
    for rows in torch.arange(40).repeat(3).split(10):
        alone.observe(X[rows], Y[rows])
        steps.append(alone.predict_proba(X))
    learner = learnt(mlp(), x=X[:10])
    thread = threading.Thread(target=learner.observe, args=(X.repeat(3, 1), Y.repeat(3)))
    thread.start()
    twins = [copier(learner)]
    while thread.is_alive():
        twins.append(copier(learner))
    for twin in twins:
        assert any(torch.equal(twin.predict_proba(X), step) for step in steps)


def test_a_learner_sent_to_a_worker_shares_no_memory_with_it():
    learner = learnt(model := mlp())
    before = learner.predict_proba(X)
    pickle.loads(ForkingPickler.dumps(learner)).observe(X, 3 - Y)
    assert torch.equal(learner.predict_proba(X), before) and not model[0].weight.is_shared()


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_goes_on_with_sparse_gradients_and_pruned_weights(copier):
    pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    model = nn.Sequential(nn.EmbeddingBag(4, 4, sparse=True), pruned, nn.Linear(4, 4))
    learner = learnt(model, x=Y[:, None])
    twin = copier(learner)
    for each in (learner, twin):
        each.observe(Y[:, None], 3 - Y)
    assert torch.equal(twin.predict_proba(Y[:, None]), learner.predict_proba(Y[:, None]))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_network_may_refer_to_its_learner(copier):
    model = mlp()
    model.learner = learner = OnlineLearner(model)
    learner.observe(X, Y)
    assert torch.equal(copier(learner).predict_proba(X), learner.predict_proba(X))


def test_a_module_that_is_deep_copied_with_its_learner_is_still_trained_in_place():
    model = mlp()
    twin_model, twin = copy.deepcopy((model, learnt(model)))
    twin.observe(X, Y)
    assert not torch.equal(twin_model[0].weight, model[0].weight)


def test_a_method_may_hold_its_first_batches_back():
    class Late(Replay):
        saved = ("skipped",)
        skipped = 0

        def observe(self, images, labels):
            self.skipped += 1
            return super().observe(images, labels) if self.skipped > 2 else None

    def late(setup, *, lr=0.1):
        return Late(setup, lr)

    with pytest.raises(ValueError, match="learnt nothing yet"):
        learnt(mlp(), late, X[:10]).predict(X)
    result = run(data=(X, Y), method=late, set={"tasks": 2}, quiet=True, no_probe=True)
    assert result["test_accuracy"][0] == [0] and result["acc"] > 0
