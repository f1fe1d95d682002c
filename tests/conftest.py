import os

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from ocar_repro import choose_device
from ocar_repro._data import cifar10, cifar100, clear, mnist, tinyimagenet
from ocar_repro._methods.methods import ranpac
from ocar_repro._run.machine import computing

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and choose_device().type != "cuda":
        pytest.skip("no CUDA device")
    if item.get_closest_marker("real_data") and not os.environ.get("OCAR_DATA"):
        pytest.skip("OCAR_DATA is not set")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("OCAR_KERNELS", raising=False)
    if "[ranpac" in request.node.name:  # one case of a test for every method; its solve is cubic
        monkeypatch.setitem(ranpac.__kwdefaults__, "projections", 128)
    for module in (cifar10, cifar100, clear, mnist, tinyimagenet):  # no test may reach a real site
        monkeypatch.setattr(module.SOURCE, "archives", {(tmp_path / "absent.zip").as_uri(): ""})
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.delenv("OCAR_DATA", raising=False)
        monkeypatch.setattr("ocar_repro._files.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture
def one_thread():
    with computing(threads=1):
        yield


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def png_tree(tmp_path):
    """Four classes in CIFAR-100's folder layout, each a tint under noise."""
    random, root = np.random.default_rng(0), tmp_path / "pictures"
    for name in ("apple", "bed", "castle", "dolphin"):
        tint = random.integers(0, 200, 3)
        for split, count in [("train", 6), ("test", 2)]:
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = (tint + random.integers(0, 50, (32, 32, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root
