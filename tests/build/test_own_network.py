"""Networks that are frozen, wrapped, sparse, or return more than a tensor."""

import copy
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from ocar_repro import run
from ocar_repro._build.own_network import split_off_head
from ocar_repro._methods.methods import METHODS

TRAINING = [name for name in METHODS if name not in ("ranpac", "patch-ridge")]  # no weight moves

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.usefixtures("one_thread"),
]
QUICK = {"quiet": True, "device": "cpu", "eval": "tasks", "no_probe": True}
SHORT = {"gdumb": {"epochs": 3}, "lpr": {"refresh_passes": 2}, "er-lwf": {"teacher_every": 1}}


def pictures(n=60):
    generator, y = torch.Generator().manual_seed(0), torch.arange(n) % 4
    patterns = torch.randn(4, 1, 4, 4, generator=generator)
    return patterns[y] + torch.randn(n, 1, 4, 4, generator=generator) / 4, y


def small():
    body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8)
    return nn.Sequential(*body, nn.BatchNorm1d(8, affine=False), nn.Linear(8, 4))


def train(network, method, data=None, **options):
    """In place. Returns the names of what changed."""
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    options = QUICK | {"set": {"passes": 1} | SHORT.get(method, {})} | options
    run(data=data or pictures(), network=lambda _: network, method=method, **options)
    return {name for name, tensor in network.state_dict().items() if not tensor.equal(before[name])}


@pytest.mark.parametrize(
    ("method", "training"), [("er", True), *[(m, False) for m in TRAINING if m != "scr"]]
)
def test_frozen_means_frozen(method, training):
    network = small().train(training).requires_grad_(False)
    network[-1].requires_grad_()
    assert train(network, method) == {"6.weight", "6.bias"}


def test_the_free_part_of_a_network_loaded_for_inference_trains():
    network = small().eval()
    network[:2].requires_grad_(False)
    assert {name[0] for name in train(network, "er")} == {"4", "5", "6"}


@pytest.mark.parametrize("method", TRAINING)
def test_every_method_trains_layers_that_torch_has_wrapped(method):
    network = small()
    nn.utils.weight_norm(network[0])
    prune.l1_unstructured(network[1], "weight", 0.25)
    parametrizations.spectral_norm(network[4])
    nn.utils.spectral_norm(network[6])
    network.insert(6, nn.Linear(8, 8))
    changed = train(network, method)
    assert {"0.weight_v", "1.weight_orig", "4.parametrizations.weight.original"} <= changed
    run(data=pictures(), network=network, method="er", **QUICK)  # which copies it


@pytest.mark.parametrize(
    "method", [m for m in TRAINING if m not in ("scr", "ocm", "onpro", "rar", "mose", "er-mkd")]
)
def test_sparse_gradients_train_as_dense_ones(method):
    y = torch.arange(60) % 4
    data, networks = (3 * y[:, None] + torch.randint(3, (60, 5)), y), []
    for sparse in (False, True):
        torch.manual_seed(0)
        networks.append(nn.Sequential(nn.EmbeddingBag(12, 6, sparse=sparse), nn.Linear(6, 4)))
        assert "0.weight" in train(networks[-1], method, data)
    assert_close(*(network.state_dict() for network in networks))


class Tempered(nn.Sequential):
    def forward(self, x):
        return {"logits": super().forward(x) / 0.1}


@pytest.mark.parametrize(("kind", "scale"), [(nn.Sequential, 1), (Tempered, 10)])
def test_a_split_network_gives_its_own_logits_and_the_input_of_its_head(kind, scale):
    layers = [nn.Flatten(), nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 4)]
    plain, x = nn.Sequential(*layers), torch.randn(5, 3, 2, 2)
    split = split_off_head(kind(*layers), x, classes=4)
    assert split.head.weight is layers[3].weight
    assert_close(split.features(x), plain[:3](x))
    assert_close(split(x), scale * plain(x))


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.body, self.ending, self.scale = small(), ending, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.ending(self.body(x), self.scale)


@pytest.mark.parametrize("method", ["ocar", "derpp", "ocar-plus", "ocm"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z, _: OrderedDict(hidden=z[:, :1], logits=z),
        lambda z, _: SimpleNamespace(logits=z),
        lambda z, _: (z, None),
    ],
)
def test_logits_in_a_container_train_as_bare_ones(ending, method):
    bare = Ending(lambda z, _: z)
    (wrapped := copy.deepcopy(bare)).ending = ending
    assert train(bare, method) == train(wrapped, method)
    assert_close(wrapped.state_dict(), bare.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "ending", [torch.div, lambda z, t: z.mul_(2) * t, lambda z, t: (z * t).log_softmax(1)]
)
def test_a_head_with_a_temperature_is_scored_as_it_predicts(ending):
    network, data = Ending(ending), pictures(200)
    result = run(data=data, test_data=data, network=lambda _: network, method="er", **QUICK)
    rows = network.eval()(data[0]).argmax(1)
    guesses = torch.tensor(list(map(int, result["head_classes"])))[rows]
    assert result["acc"] == pytest.approx(100 * (guesses == data[1]).float().mean().item())
    assert network.scale != 2 and result["acc"] > 60


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: Ending(lambda z, _: z.sigmoid()), "remove any softmax"),
        (lambda: Ending(lambda z, _: z.relu_()), "remove any softmax"),
        (lambda: Ending(lambda z, _: {"logits": None}), "return its logits"),
        (lambda: Ending(lambda z, _: z[:, None]), "return its logits"),
        (lambda: Ending(lambda z, _: {"a": z, "b": z}), "call its logits 'logits'"),
        (lambda: small().requires_grad_(False), "every parameter of the network is frozen"),
        (lambda: torch.jit.trace(small(), pictures()[0]), "plain nn.Module"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_trained_is_refused(network, message):
    with pytest.raises(ValueError, match=message):
        train(network(), "er")


def test_other_first_weights_are_another_run(tmp_path):
    network, options = small(), QUICK | {"data": pictures(), "out": tmp_path, "method": "er"}
    first = run(network=network, stop_after_task=1, **options)
    assert run(network=copy.deepcopy(network), stop_after_task=1, **options) == first
    for stop in (1, 2):
        with pytest.raises(FileExistsError, match="other first weights"):
            run(network=small(), stop_after_task=stop, **options)
    assert run(network=network, **options)["first_weights"] == first["first_weights"]


def test_a_network_that_was_trained_in_place_goes_on(tmp_path):
    network = small()
    train(network, "er", out=tmp_path, stop_after_task=1)
    assert train(network, "er", out=tmp_path) and not train(network, "er", out=tmp_path)


def test_a_single_class_is_no_error():
    x, y = pictures()
    assert run(data=(x, 0 * y), method="ocar", **QUICK | {"no_probe": False})["probed_acc"] == 100
