"""Named and frozen networks. No weights are downloaded."""

import json
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from ocar_repro import OnlineLearner, Views, run
from ocar_repro._benchmarks.datasets import load_digits
from ocar_repro._build.assembly import build_setup
from ocar_repro._build.config import configure
from ocar_repro._build.frozen import split_encoder
from ocar_repro._build.named_network import NetworkViews, find_network
from ocar_repro._sweep import grid
from ocar_repro.cli import main

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"benchmark": "folder", "quiet": True, "no_probe": True, "eval": "tasks"}
NAME = "timm:test_resnet.r160_in1k"
NETWORK = """
import torch
from torch import nn

class Watched(nn.Sequential):
    pretrained_cfg = {"input_size": (3, 12, 12), "mean": (0, 0, 0), "std": (1, 1, 1)}

    def forward(self, x):
        assert x.shape[1:] == (3, 12, 12) and -0.2 < x.min() and x.max() < 1.2
        with open(__file__ + ".log", "a") as log:
            print(len(x), file=log)
        return super().forward(x)

def build(classes):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return Watched(*layers, nn.Linear(8, classes))
"""


@pytest.fixture
def downloads(monkeypatch):
    create, asked = timm.create_model, []

    def without_weights(name, pretrained, **options):
        asked.extend([name] * pretrained)
        return create(name, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", without_weights)
    return asked


@pytest.fixture
def network(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    return f"{tmp_path / 'net.py'}:build"


@pytest.mark.parametrize("freeze", [True, False])
def test_a_timm_run_predicts_with_no_second_download(freeze, downloads, png_tree, tmp_path):
    settings = {"freeze": freeze, "passes": 1} | ({} if freeze else {"input_size": 40})
    options = {"data": png_tree, "network": NAME, "out": tmp_path / "run", "set": settings}
    result = run(method="ocar-auto", **options, **QUICK)
    assert result["config"]["network"] == NAME and len(downloads) == 1
    assert result["config"]["image_size"] == (160 if freeze else 40)
    learner = OnlineLearner.load(tmp_path / "run")
    for name, accuracy in result["class_accuracy"].items():
        guesses = learner.predict(sorted((png_tree / "test" / name).iterdir()))
        assert 100 * (guesses == name).mean() == accuracy
    assert len(downloads) == 1


def test_frozen_features_are_computed_once_for_all_methods_and_seeds(network, png_tree, tmp_path):
    log, counts = tmp_path / "net.py.log", []
    for method, seed in [("er", 0), ("ocar-auto", 1), ("ranpac", 2)]:
        log.write_text("")
        run(method=method, seed=seed, data=png_tree, network=network, set="freeze=true", **QUICK)
        counts.append(sum(map(int, log.read_text().split())))
    assert counts[0] == 32 + counts[1] and counts[1] == counts[2] <= 15  # but for first looks


def test_the_cache_tells_apart_networks_with_the_same_weights(png_tree, tmp_path):
    for index, activation in enumerate([nn.ReLU(), nn.Tanh()]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), activation, nn.Linear(8, 4))
        options = {"data": png_tree, "network": model, "out": tmp_path / str(index)}
        run(method="er", set={"freeze": True}, **options, **QUICK)
    first, second = (torch.load(tmp_path / f"{n}/checkpoint.pt")["learner"] for n in (0, 1))
    assert first["memory"]["images"].min() == 0 > second["memory"]["images"].min()


def test_a_small_picture_arrives_as_timm_s_own_transform_makes_it():
    pixels = np.random.default_rng(0).integers(60, 200, (32, 32, 3), dtype=np.uint8)
    network = find_network("timm:resnet18.a1_in1k", pretrained=False)
    stated = timm.data.resolve_model_data_config(network.build(2))
    theirs = timm.data.create_transform(**stated | {"crop_pct": 1.0})(Image.fromarray(pixels))
    views = NetworkViews(Views([0.5], [0.25], 0, False, torch.device("cpu")), network.expects, None)
    ours = views.plain(torch.tensor(pixels)[None])[0]
    assert_close(ours, theirs, atol=0.03, rtol=0)  # theirs is rounded to bytes


def test_the_head_on_the_encoder_s_features_is_the_whole_network():
    whole = build_setup(configure("digits", "er"), (8, 8, 1), 10, torch.device("cpu"))
    encoder, of_the_head = split_encoder(whole)
    images = load_digits().test_inputs
    assert_close(of_the_head.model(encoder(images)), whole.model(whole.views.plain(images)))


def test_freezing_leaves_all_but_the_head_as_it_was():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    body, head = (
        {name: value.clone() for name, value in part.state_dict().items()}
        for part in (model[:2], model[2])
    )
    OnlineLearner(model, freeze=True).observe(torch.randn(40, 3), torch.arange(40) % 2)
    assert_close(model[:2].state_dict(), body, rtol=0, atol=0)
    assert not torch.equal(model[2].weight, head["weight"]) and model[0].weight.requires_grad


def test_a_file_s_network_on_the_command_line(network, png_tree, tmp_path, capsys):
    options = {"benchmark": "folder", "methods": ["er"], "seeds": [0], "out": tmp_path / "runs"}
    options |= {"data": str(png_tree), "network": network, "set": ["image_size=20"]}
    (job,) = grid.plan(**options)
    assert main(job.arguments) == 0 and grid.plan(**options)[0].is_finished
    recorded = json.loads((job.folder / "result.json").read_text())["config"]["network"]
    assert recorded.startswith("net.py:build@")
    command = ["predict", str(job.folder), str(png_tree / "test/bed")]
    assert main(command) == 1 and "--network" in capsys.readouterr().err
    assert main([*command, "--network", network]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("timm:resnet81", "timm has no model 'resnet81'"),
        ("timm:resnet18.nonsense", "cannot load timm:resnet18.nonsense"),
        ("resnet18", "timm:NAME or file.py:function"),
        ("absent.py:build", "no file absent.py"),
    ],
)
def test_a_bad_name_is_refused_in_a_line(name, cause):
    with pytest.raises((ValueError, OSError), match=cause) as refusal:
        run(benchmark="digits", network=name)
    assert "\n" not in str(refusal.value)


def test_timm_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match="pip install timm"):
        OnlineLearner(NAME)
