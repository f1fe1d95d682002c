"""Frozen features."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ocar_repro import _files as files
from ocar_repro._build.assembly import describe_weights
from ocar_repro._build.fingerprint import compute_alike, fingerprint
from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.storage import Images, cached
from ocar_repro._gpu.host import upload
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import extract_features
from ocar_repro._methods.buffer import Memory
from ocar_repro._nn.networks import Classifier


@dataclass(frozen=True)
class Encoder:
    "The frozen part of `model`, with the views that feed it."

    model: Classifier
    views: Views

    def __call__(self, images: Tensor) -> Tensor:
        # Large images leave a CPU's cache in larger groups.
        is_whole = torch.compiler.is_compiling() or not images.is_cpu
        parts = [images] if is_whole else images.split(16)
        network, view = self.model.features, self.views.plain
        return torch.cat([extract_features(network, part, view) for part in parts])


def split_encoder(setup: Setup) -> tuple[Encoder, Setup]:
    "The encoder, and a setup for learning from what it gives."
    head, device = setup.model.head, setup.device
    with torch.random.fork_rng(devices=[]):
        model = Classifier(nn.Identity(), 1, 1)
    model.head, shape, generator = head, (head.in_features,), setup.generator("memory")
    memory = Memory(len(setup.memory.keys), shape, device, generator, head.weight.dtype)
    return Encoder(setup.model, setup.views), replace(setup, model=model, memory=memory)


def _name_of(ours: Tensor, stem: str) -> str:
    "The name under which the cache knows a network that computes the same."
    folder, name = (
        files.cache_folder() / "fingerprints",
        f"{stem}-{describe_weights({'': ours})}.pt",
    )
    with suppress(OSError, ValueError):
        for path in sorted(folder.glob(f"{stem}-*")):
            if compute_alike(files.load_tensors(path)["fingerprint"], ours):
                return path.name
        folder.mkdir(parents=True, exist_ok=True)
        files.save_tensors({"fingerprint": ours}, folder / name)
    return name


def encoded(dataset: Dataset, encoder: Encoder, device: torch.device) -> Dataset:
    "`dataset`, with features in place of its images."
    model = encoder.model
    if isinstance(model.features, nn.Identity) and len(dataset.train_inputs.shape) == 2:
        return dataset

    def encode(images: Images, rows: Tensor) -> Tensor:
        return encoder(upload(images[rows], device)).cpu()

    first = encode(dataset.train_inputs, torch.arange(1))
    of_head = set(model.head.parameters())
    weights = model.features.state_dict(keep_vars=True)
    body = {name: w.detach() for name, w in weights.items() if w not in of_head}
    form = tuple(dataset.train_inputs.shape[1:]), dataset.train_inputs.dtype, device
    stem = f"{dataset.describe()['sha256'][:16]}-{describe_weights(body)}"
    key = _name_of(fingerprint(model.features, encoder.views, *form), stem)

    def features(images: Images, split: str) -> Images:
        def parts() -> Iterator[np.ndarray]:
            groups = torch.arange(len(images)).split(64)
            for rows in tqdm(groups, f"{split} features", disable=None, leave=False, delay=2):
                yield encode(images, rows).numpy()

        return cached((key, split), [], (len(images), first.shape[1]), parts, first.dtype)

    train, test = features(dataset.train_inputs, "training"), features(dataset.test_inputs, "test")
    return replace(dataset, train_inputs=train, test_inputs=test)
