"""A fingerprint notices a changed network, and never stands in the way of saving."""

import pytest
import torch
from torch import nn
from transformers import RobertaConfig, RobertaModel

from ocar_repro import OnlineLearner, Views
from ocar_repro._build.fingerprint import compute_alike, fingerprint

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")


class Prepared(nn.Sequential):
    def __init__(self, prepare, activation):
        torch.manual_seed(0)
        super().__init__(nn.Linear(12, 8), activation, nn.Linear(8, 2))
        self.prepare = prepare

    def forward(self, x):
        return super().forward(self.prepare(x))


def of(network):
    return fingerprint(network, Views([0.5], [0.25], 0, False, CPU), (12,), torch.float32, CPU)


def only_shares(x):
    assert ((x >= 0) & (x <= 1)).all()
    return x


@pytest.mark.parametrize("prepare", [torch.log, lambda x: (x - 5000).sqrt(), only_shares])
def test_a_change_is_noticed_in_a_network_that_cannot_take_noise(prepare):
    relu, again, tanh = (of(Prepared(prepare, a)) for a in (nn.ReLU(), nn.ReLU(), nn.Tanh()))
    assert compute_alike(relu, again) and not compute_alike(relu, tanh)


def test_a_change_before_the_first_layer_is_noticed():
    log, root, picky = (of(Prepared(f, nn.ReLU())) for f in (torch.log, torch.sqrt, only_shares))
    assert not compute_alike(log, root)
    assert not compute_alike(of(Prepared(torch.clone, nn.ReLU())), picky)


def test_the_shorter_fingerprint_of_an_earlier_release_is_still_checked():
    relu, tanh = (of(Prepared(torch.clone, a)) for a in (nn.ReLU(), nn.Tanh()))
    assert compute_alike(relu[:8], relu) and not compute_alike(relu[:8], tanh)


def test_noise_moves_no_buffer():
    network = nn.Sequential(torch.ao.quantization.MinMaxObserver(), nn.Linear(12, 2))
    assert of(network).isfinite().all() and network[0].max_val == -torch.inf


def test_a_network_that_fails_on_every_fixed_input_is_saved(tmp_path):
    def only_whole_numbers(x):
        assert torch.equal(x, x.round())
        return x

    x = torch.randint(3, (10, 12)).float()
    learner = OnlineLearner(Prepared(only_whole_numbers, nn.ReLU()), standardise=False)
    learner.observe(x, torch.arange(10) % 2)
    learner.save(tmp_path / "learner.pt")
    loaded = OnlineLearner.load(tmp_path / "learner.pt", Prepared(only_whole_numbers, nn.ReLU()))
    assert torch.equal(loaded.predict_proba(x), learner.predict_proba(x))


def test_a_model_with_one_token_type_is_saved_and_told_from_another(tmp_path):
    def roberta(activation):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"vocab_size": 9, "max_position_embeddings": 12, "intermediate_size": 8}
        options = {"type_vocab_size": 1, "hidden_act": activation, "initializer_range": 0.5}
        return RobertaModel(RobertaConfig(**sizes, **options))

    x = {"input_ids": [[0, 5, 2], [0, 6, 7, 2]]}
    learner = OnlineLearner(roberta("gelu"), freeze=True)
    learner.observe(x, [0, 1])
    learner.save(path := tmp_path / "learner.pt")
    loaded = OnlineLearner.load(path, roberta("gelu"))
    assert (loaded.predict_proba(x) == learner.predict_proba(x)).all()
    with pytest.raises(ValueError, match="computes something else"):
        OnlineLearner.load(path, roberta("tanh"))
