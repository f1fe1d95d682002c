"""The default learner on the streams that users bring, beside what it should match.

    python benchmarks/studies/default_learner.py STUDY FILE [--seeds 0 1 2]

Seeds from 100 up are for making choices: they score a part of the training data, and never the
test data. OCAR_DATA names a folder with cifar100, banking77 (train.csv, test.csv) and drift
(elec.csv, weather.csv).
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from torch import Tensor, nn

from ocar_repro import OnlineLearner
from ocar_repro._build.assembly import build_setup
from ocar_repro._build.config import configure
from ocar_repro._build.frozen import encoded, split_encoder
from ocar_repro._data.cifar100 import load_cifar100
from ocar_repro._files import cache_folder
from ocar_repro._run.machine import computing, versions

DATA = Path(os.environ.get("OCAR_DATA", "."))
CPU = torch.device("cpu")
RESNET = "timm:resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Rows = Iterator[tuple[str, str, dict[str, float]]]  # the stream, the learner, and its figures
Splits = tuple[Tensor, Tensor, Tensor, Tensor]


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 100), nn.ReLU(), nn.Linear(100, 1))


def digits() -> Splits:
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    test = torch.arange(len(y)) % 5 == 0
    return x[~test].float() / 16, y[~test], x[test].float() / 16, y[test]


def cached(compute: Callable[[], Splits]) -> Callable[[], Splits]:
    """Features are computed once, into the package's cache folder."""

    def read() -> Splits:
        if not (path := cache_folder() / f"{compute.__name__}.pt").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path)
        return tuple(torch.load(path))

    return read


@cached
def banking77() -> Splits:
    from transformers import AutoModel, AutoTokenizer

    tokenise = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModel.from_pretrained(MINILM)
    splits = []
    for split in ("train", "test"):
        table = pd.read_csv(DATA / f"banking77/{split}.csv")
        parts = []
        for start in range(0, len(table), 32):
            texts = list(table["text"][start : start + 32])
            batch = tokenise(texts, padding=True, return_tensors="pt")
            with torch.no_grad():
                mask = batch["attention_mask"][..., None]
                states = model(**batch)[0]
            parts.append((states * mask).sum(1) / mask.sum(1))
        splits += [torch.cat(parts), torch.tensor(pd.factorize(table["category"], True)[0])]
    return tuple(splits)


@cached
def frozen_cifar100() -> Splits:
    config = configure("cifar100", "ranpac", settings={"input_size": 128}, network=RESNET)
    encoder, _ = split_encoder(build_setup(config, (32, 32, 3), 100, CPU))
    data = encoded(load_cifar100(DATA / "cifar100"), encoder, CPU)
    return data.train_inputs, data.train_labels, data.test_inputs, data.test_labels


def shuffled(splits: Splits, seed: int) -> Splits:
    x, y, test_x, test_y = splits
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    x, y, held = x[order], y[order], len(y) // 5
    return (x[held:], y[held:], x[:held], y[:held]) if seed >= 100 else (x, y, test_x, test_y)


def percent(hits: Any) -> float:
    return 100 * float(np.mean(np.asarray(hits)))


def by_tasks(learner: OnlineLearner, splits: Splits, tasks: int, seed: int) -> dict[str, float]:
    """Classes in groups, ten samples a batch, scored ten times in each group."""
    x, y, test_x, test_y = splits
    classes = y.unique()[torch.randperm(len(y.unique()), generator=torch.manual_seed(seed))]
    seen = classes[:0]
    curve = []
    times = []
    scoring = 0.0
    for group in classes.tensor_split(tasks):
        seen = torch.cat([seen, group])
        batches = torch.isin(y, group).nonzero()[:, 0].split(10)
        tested = torch.isin(test_y, seen).nonzero()[:, 0]
        for index, rows in enumerate(batches, 1):
            started = time.process_time()
            learner.observe(x[rows], y[rows])
            times.append(time.process_time() - started)
            if x.ndim == 2 and index * 10 // len(batches) > (index - 1) * 10 // len(batches):
                started = time.process_time()
                some = tested[:: 1 + len(tested) // 1000]
                curve.append(percent(learner.predict(test_x[some]) == test_y[some]))
                scoring += time.process_time() - started
    figures = {"acc": percent(learner.predict(test_x) == test_y), "seconds": sum(times) + scoring}
    slowest = max(times[1:]) / np.median(times)  # the first batch builds the learner
    return figures | ({"aaa": np.mean(curve)} if curve else {"slowest batch": slowest})


def frozen(seed: int) -> Rows:
    for name, load, tasks in [("Banking77", banking77, 11), ("CIFAR-100", frozen_cifar100, 20)]:
        splits = shuffled(load(), seed)
        for method in ("ocar-max", "ranpac"):
            learner = OnlineLearner(nn.Linear(splits[0].shape[1], 1), method, seed=seed)
            yield name, method, by_tasks(learner, splits, tasks, seed)


def late_class(seed: int) -> Rows:
    """All classes but one, shuffled; then 20 samples of that one, among 80 of the others."""
    for name, load in [
        ("digits", digits),
        ("Banking77", banking77),
        ("CIFAR-100", frozen_cifar100),
    ]:
        x, y, test_x, test_y = shuffled(load(), seed)
        classes = y.unique()[torch.randperm(len(y.unique()), generator=torch.manual_seed(seed))]
        for late in classes[:3]:
            old = (y != late).nonzero()[:10_000, 0]
            new = (y == late).nonzero()[:20, 0]
            last = torch.cat([old[-80:], new])[torch.randperm(80 + len(new))]
            model = mlp(64) if name == "digits" else nn.Linear(x.shape[1], 1)
            learner = OnlineLearner(model, seed=seed)
            is_late = test_y == late
            learner.observe(x[old[:-80]], y[old[:-80]])
            before = percent((learner.predict(test_x) == test_y)[~is_late])
            learner.observe(x[last], y[last])
            hits = learner.predict(test_x) == test_y
            figures = {"recall": percent(hits[is_late]), "cost": before - percent(hits[~is_late])}
            yield name, "ocar-max", figures


def fine_tuning(seed: int) -> Rows:
    """20 classes of CIFAR-100 in four groups, with 100 images of each, at 64 pixels."""
    data = load_cifar100(DATA / "cifar100")
    splits = data.train_inputs, data.train_labels, data.test_inputs, data.test_labels
    x, y, test_x, test_y = shuffled(splits, seed)
    classes = torch.randperm(100, generator=torch.manual_seed(seed))[:20]
    rows = torch.cat([(y == c).nonzero()[:100, 0] for c in classes]).sort().values
    tested = torch.isin(test_y, classes)
    for freeze in (True, False):
        learner = OnlineLearner(RESNET, seed=seed, freeze=freeze, input_size=64, device=CPU)
        figures = by_tasks(learner, (x[rows], y[rows], test_x[tested], test_y[tested]), 4, seed)
        yield "20 classes", "frozen" if freeze else "fine-tuned", figures


def units(seed: int) -> Rows:
    """The same features, standardised and with units from 1e-3 to 1e5."""
    random = np.random.default_rng(seed)
    problems = {
        "Friedman regression": datasets.make_friedman1(5000, noise=1, random_state=seed),
        "five classes": datasets.make_classification(
            5000, 10, n_informative=8, n_classes=5, n_clusters_per_class=1, random_state=seed
        ),
    }
    for name, (x, y) in problems.items():
        z = (x - x.mean(0)) / x.std(0)
        scales = random.permutation(np.logspace(-3, 5, 10))
        forms = {"standardised": z, "own units": (z + random.uniform(-9, 9, 10)) * scales}
        for form, features in forms.items():
            torch.manual_seed(seed)
            learner = OnlineLearner(mlp(10), seed=seed)
            learner.observe(features[:3000], y[:3000])
            guesses = learner.predict(features[3000:])
            errors = np.abs(guesses - y[3000:]) if y.dtype == float else 100 * (guesses != y[3000:])
            yield name, form, {"error": errors.mean()}


def prequential(learner: OnlineLearner, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each sample but the first is predicted, and then learnt."""
    guesses = []
    for row in range(len(y)):
        guesses += learner.predict(x[row : row + 1]).tolist() if row else []
        learner.observe(x[row : row + 1], y[row : row + 1])
    return np.array(guesses) == y[1:]


def drifting_streams(seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    from river.datasets import Bananas, Phishing

    for name, file in [("Electricity", "elec"), ("Weather", "weather")]:
        table = pd.read_csv(DATA / f"drift/{file}.csv").to_numpy()
        table = table[:2000] if seed >= 100 else table
        yield name, table[:, :-1], table[:, -1].astype(int)
    for stream in [Phishing] if seed >= 100 else [Phishing, Bananas]:
        x, y = zip(*((list(row.values()), label) for row, label in stream()), strict=True)
        is_late = np.arange(len(y)) >= len(y) / 2
        yield f"{stream.__name__}, swapped midway", np.array(x), np.array(y) ^ is_late


def drift(seed: int) -> Rows:
    for name, x, y in drifting_streams(seed):
        torch.manual_seed(seed)
        learner = OnlineLearner(mlp(x.shape[1]), seed=seed, drift=True)
        yield name, "drift=True", {"acc": percent(prequential(learner, x, y))}


def drift_peers(seed: int) -> Rows:
    from river.forest import ARFClassifier

    from ocar_repro._methods.drift import DriftEnsemble

    for name, x, y in drifting_streams(seed):
        hits = {"the last label": y[1:] == y[:-1]}
        alone = DriftEnsemble()
        forest = ARFClassifier(seed=seed)
        guesses = []
        for features, label in zip(x, y.tolist(), strict=True):
            row = dict(enumerate(features.tolist()))
            silent = np.full(2, 0.5)
            guesses.append((alone.chances(features, silent).argmax(), forest.predict_one(row)))
            alone.learn(features, silent, int(label))
            forest.learn_one(row, label)
        for learner_name, column in [("without the network", 0), ("River's forest", 1)]:
            hits[learner_name] = np.array([pair[column] for pair in guesses[1:]]) == y[1:]
        yield from ((name, key, {"acc": percent(value)}) for key, value in hits.items())


STUDIES: dict[str, Callable[[int], Rows]] = {
    study.__name__: study for study in (frozen, late_class, fine_tuning, units, drift, drift_peers)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    lines = []
    with computing(threads=1):
        for seed in options.seeds:
            for stream, learner, figures in STUDIES[options.study](seed):
                lines.append({"stream": stream, "learner": learner, "seed": seed} | figures)
                print(*(f"{v:.4g}" if isinstance(v, float) else v for v in lines[-1].values()))
                table = pd.DataFrame(lines).assign(commit=(versions()["commit"] or "")[:7])
                table.to_csv(options.file, index=False, float_format="%.4g")
