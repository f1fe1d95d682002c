"""From a user's words to a trainer: settings, devices, assembly, fingerprints and tokens."""

import pytest
import torch
from torch import nn

from ocar_repro import Views, choose_device
from ocar_repro._build.assembly import build_learner, build_setup
from ocar_repro._build.config import configure
from ocar_repro._build.extras import Extras
from ocar_repro._build.fingerprint import compute_alike, fingerprint
from ocar_repro._build.settings import checked, choose, keywords
from ocar_repro._build.tokens import checking_tokens
from ocar_repro._build.trainer import Trainer
from ocar_repro._limits import Count, Positive

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("DER++", "derpp"), ("ER+LwF", "er-lwf"), ("A-GEM", "agem"), ("i.i.d.", "iid")],
)
def test_a_name_may_be_spelt_as_in_its_paper(typed, meant):
    assert choose("method", typed, ["iid", "derpp", "er-lwf", "agem"]) == meant


def test_a_slip_is_refused_with_a_hint():
    with pytest.raises(ValueError, match="Did you mean passes"):
        choose("setting", "pases", ["passes"])
    with pytest.raises(ValueError, match="point for decimals"):
        checked("lr", "0,001", float)


def test_a_value_is_checked_against_its_range():
    assert checked("lr", "1e-3", Positive) == 0.001
    with pytest.raises(ValueError, match="greater than or equal to 1"):
        checked("epochs", "0", Count)


def test_a_whole_default_without_an_annotation_allows_fractions():
    weight = keywords(lambda setup, weight=1: None, after=1)["weight"]
    assert [checked("weight", text, weight.annotation) for text in ("2", "1e-3")] == [2, 0.001]


def test_only_changed_settings_are_recorded():
    assert Extras().changed() == {}
    assert Extras(momentum=0.9).changed() == {"momentum": 0.9}


def test_a_device_is_chosen_if_it_works():
    assert choose_device("CPU").type == "cpu"
    with pytest.raises(ValueError, match="not available"):
        choose_device("cuda:99")


def test_the_initial_weights_depend_on_the_seed_alone():
    def initial_head(method, seed):
        learner = build_learner(configure("digits", method, seed), (8, 8, 1), 10, CPU)
        return learner.setup.model.head.weight

    assert torch.equal(initial_head("er", 0), initial_head("ocar", 0))
    assert not torch.equal(initial_head("er", 0), initial_head("er", 1))


def test_a_step_leaves_the_global_generator_as_it_was(monkeypatch):
    config = configure("digits", "er")
    trainer = Trainer(config, build_setup(config, (8, 8, 1), 10, CPU))
    monkeypatch.setattr(trainer.learner, "observe", lambda *_: torch.rand(()))
    before = torch.get_rng_state()
    assert trainer.observe(torch.zeros(2, 8, 8, 1).byte(), torch.arange(2), 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_fingerprint_sees_another_activation_but_not_rounding():
    layer = nn.Linear(3, 5)
    views = Views([0.5], [0.25], 0, False, CPU)
    relu, again, gelu = (
        fingerprint(nn.Sequential(layer, activation), views, (3,), torch.float32, CPU)
        for activation in (nn.ReLU(), nn.ReLU(inplace=True), nn.GELU())
    )
    assert compute_alike(relu, again * 1.001)
    assert not compute_alike(relu, gelu)


def test_a_token_beyond_the_embedding_is_refused():
    network = nn.EmbeddingBag(5, 2)
    tokens = torch.tensor([[0, 5]])
    with pytest.raises(ValueError, match="rows 0 to 4"), checking_tokens(tokens):
        network(tokens)
