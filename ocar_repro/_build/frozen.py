"""Frozen features: `freeze=true` trains the head alone, and computes no feature twice.

The network is cut before its head. The method sees only that head and a stream of feature vectors,
so every method for vectors works unchanged. Its replay buffer stores features, and nothing is
augmented.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ocar_repro import _files as files
from ocar_repro._benchmarks.datasets import Dataset, Inputs
from ocar_repro._build.assembly import describe_weights
from ocar_repro._build.fingerprint import compute_alike, fingerprint
from ocar_repro._data.storage import cached
from ocar_repro._gpu.host import upload
from ocar_repro._methods.buffer import Memory
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import extract_features
from ocar_repro._nn.networks import Classifier


@dataclass(frozen=True)
class Encoder:
    "The frozen part of `model`, with the views that feed it."

    model: Classifier
    views: Views

    def __call__(self, inputs: Tensor) -> Tensor:
        # Large images leave a CPU's cache in larger groups.
        is_whole = torch.compiler.is_compiling() or not inputs.is_cpu
        parts = [inputs] if is_whole else inputs.split(16)
        network = self.model.features
        return torch.cat([extract_features(network, part, self.views.plain) for part in parts])


def split_encoder(setup: Setup) -> tuple[Encoder, Setup]:
    "The encoder, and a setup for learning from what it gives."
    head = setup.model.head
    with torch.random.fork_rng(devices=[]):
        model = Classifier(nn.Identity(), 1, 1)
    model.head = head
    size = len(setup.memory.keys)
    generator = setup.generator("memory")
    memory = Memory(size, (head.in_features,), setup.device, generator, head.weight.dtype)
    return Encoder(setup.model, setup.views), replace(setup, model=model, memory=memory)


def _name_of(ours: Tensor, stem: str) -> str:
    "The name under which the cache knows a network that computes the same."
    folder = files.cache_folder() / "fingerprints"
    name = f"{stem}-{describe_weights({'': ours})}.pt"
    with suppress(OSError, ValueError):
        for path in sorted(folder.glob(f"{stem}-*")):
            if compute_alike(files.load_tensors(path)["fingerprint"], ours):
                return path.name
        folder.mkdir(parents=True, exist_ok=True)
        files.save_tensors({"fingerprint": ours}, folder / name)
    return name


def encoded(dataset: Dataset, encoder: Encoder, device: torch.device) -> Dataset:
    """`dataset`, with features in place of its inputs.

    Encoding it all at the start is no look at the future: each sample is encoded alone, by weights
    that never change. The features are cached on disk for other seeds and methods, under the data,
    the weights and a fingerprint, which tells apart networks that differ in code or preprocessing.
    """
    model = encoder.model

    def encode(inputs: Inputs, rows: Tensor) -> Tensor:
        return encoder(upload(inputs[rows], device)).cpu()

    first = encode(dataset.train_inputs, torch.arange(1))
    of_head = set(model.head.parameters())
    weights = model.features.state_dict(keep_vars=True)
    body = {name: w.detach() for name, w in weights.items() if w not in of_head}
    shape = tuple(dataset.train_inputs.shape[1:])
    stem = f"{dataset.describe()['sha256'][:16]}-{describe_weights(body)}"
    ours = fingerprint(model.features, encoder.views, shape, dataset.train_inputs.dtype, device)
    key = _name_of(ours, stem)

    def features(inputs: Inputs, split: str) -> Inputs:
        def parts() -> Iterator[np.ndarray]:
            groups = torch.arange(len(inputs)).split(64)
            for rows in tqdm(groups, f"{split} features", disable=None, leave=False, delay=2):
                yield encode(inputs, rows).numpy()

        return cached((key, split), [], (len(inputs), first.shape[1]), parts, first.dtype)

    train = features(dataset.train_inputs, "training")
    test = features(dataset.test_inputs, "test")
    return replace(dataset, train_inputs=train, test_inputs=test)
