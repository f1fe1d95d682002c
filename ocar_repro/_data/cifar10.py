"""Loading CIFAR-10 (Krizhevsky, 2009) from Parquet files, the original pickles or folders.

Each layout is sorted by class and then by file name, as CIFAR-100 is. Parquet rows without names
keep their order, so a seed can give another stream there than on the pickles. A record's
`data.sha256` tells them apart.

The real files have not been read: the tests write made-up ones in the same forms, and compare our
reading of the pickles with torchvision's.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.cifar100 import from_folders, in_our_order, read_split, unpickle
from ocar_repro._data.downloads import Source, unreadable

_HUB = (
    "https://huggingface.co/datasets/uoft-cs/cifar10/resolve/"
    "0b2714987fa478483af9968de7c934580d0bb9a2/plain_text"
)
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
SOURCE = Source(
    "CIFAR-10",
    folders=("cifar-10-batches-py", "cifar10", "cifar-10", "cifar10-parquet", "cifar10/plain_text"),
    markers=("data_batch_1", "train/airplane", "train*.parquet"),
    archives={
        f"{_HUB}/train-00000-of-00001.parquet": (
            "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883"
        ),
        f"{_HUB}/test-00000-of-00001.parquet": (
            "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de"
        ),
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": (
            "c58f30108f718f92721af3b95e74349a"
        ),
    },
    inner="cifar-10-batches-py",
    layout=(
        "data_batch_1 to 5, test_batch and batches.meta. The two Parquet files of uoft-cs/cifar10 "
        "on Hugging Face also do, and so do folders of train/<class>/ and test/<class>/"
    ),
    parquet_folder="cifar10-parquet",
)


def _from_pickles(place: Path) -> tuple[list[Any], list[str]]:
    (names,) = unpickle(place / "batches.meta", "label_names")
    splits: list[Any] = []
    for files in ([f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]):
        parts = [unpickle(place / name, "data", "labels", "filenames") for name in files]
        try:
            columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        except ValueError as error:
            raise unreadable(place, error) from error
        splits += in_our_order(place, names, *columns)
    return splits, sorted(names)


def _from_parquet(place: Path) -> tuple[list[Any], list[str]]:
    splits = []
    for split in ("train", "test"):
        if not any(place.glob(f"{split}*.parquet")):
            raise FileNotFoundError(f"{place} lacks CIFAR-10's {split}*.parquet")
        images, labels, names = read_split(place, split, "label", len(_CLASSES))
        order = np.lexsort((names, labels))
        splits += [torch.from_numpy(images[order]), torch.from_numpy(labels[order])]
    return splits, list(_CLASSES)


def load_cifar10(folder: Path | None = None) -> Dataset:
    "Load CIFAR-10, in any of its layouts."
    place = SOURCE.locate(folder)
    if (place / "data_batch_1").exists():
        splits, classes = _from_pickles(place)
    elif (place / "train").is_dir():
        splits, classes = from_folders(place, SOURCE)
    else:
        splits, classes = _from_parquet(place)
    x, y, test_x, test_y = splits
    subset = SOURCE.shortfall(f"{len(y)} + {len(test_y)} images", "50000 + 10000 images")
    return Dataset(x, y, test_x, test_y, classes, subset=subset)
