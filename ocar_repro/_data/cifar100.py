"""Loading CIFAR-100 (Krizhevsky, 2009) from Parquet files, the original pickles or folders.

All three are read into one order, by class and then by file name, so a seed gives the same stream
from each. A download tries Hugging Face's Parquet files first, because the original host is slow.

The real Parquet files have not been read. Their columns and labels are taken from the data set's
card and the script that built it, and their checksums from several public projects that pin them.
The tests write all of CIFAR-100 in that form, shuffled, and get our digest back. If the real files
do not give that digest, a warning says so.
"""

import hashlib
import io
import pickle
import warnings
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.downloads import OWN_IMAGES, Source, unreadable
from ocar_repro._data.images import decode_split
from ocar_repro._data.listing import list_splits
from ocar_repro._errors import UsageError

_HUB = (
    "https://huggingface.co/datasets/uoft-cs/cifar100/resolve/"
    "aadb3af77e9048adbea6b47c21a81e47dd092ae5/cifar100"
)
SOURCE = Source(
    "CIFAR-100",
    folders=("cifar-100-python", "cifar100", "cifar-100", "cifar100-parquet", "cifar100/cifar100"),
    markers=("train", "train*.parquet"),
    archives={
        f"{_HUB}/train-00000-of-00001.parquet": (
            "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23"
        ),
        f"{_HUB}/test-00000-of-00001.parquet": (
            "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68"
        ),
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": (
            "eb9058c3a382ffc7106e4002c42a8d85"
        ),
    },
    inner="cifar-100-python",
    layout=(
        "train, test and meta. The two Parquet files of uoft-cs/cifar100 on Hugging Face also do, "
        "and so do folders of train/<class>/*.png and test/<class>/*.png"
    ),
    parquet_folder="cifar100-parquet",
)


class _ArrayUnpickler(pickle.Unpickler):
    "Builds NumPy arrays and plain values only, so that a data file cannot run code."

    def find_class(self, module: str, name: str) -> Any:
        if name == "_reconstruct" and module.startswith("numpy."):
            return np.empty(0).__reduce__()[0]
        if name == "_frombuffer" and module.startswith("numpy."):
            return np.empty(0).__reduce_ex__(5)[0]
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def unpickle(path: Path, *keys: str) -> list[Any]:
    "The values of `keys` in a pickled dict of arrays, read without running any code of the file's."
    try:
        with path.open("rb") as file:
            contents = _ArrayUnpickler(file, encoding="latin1").load()
        return [contents[key] for key in keys]
    except Exception as error:  # damaged bytes can raise almost anything
        raise unreadable(path, error) from error


def in_our_order(path: Path, names: list[str], *columns: Any) -> tuple[Tensor, Tensor]:
    "The images and labels in the `columns` of the pickle at `path`, by class and then file name."
    data, numbers, filenames = columns
    try:
        classes = sorted(names)
        labels = np.array([classes.index(names[number]) for number in numbers])
        order = np.lexsort((filenames, labels))
        images = torch.from_numpy(data[order]).view(-1, 3, 32, 32).permute(0, 2, 3, 1)
        return images.contiguous(), torch.from_numpy(labels[order]).long()
    except Exception as error:
        raise unreadable(path, error) from error


def _read_pickle(path: Path) -> tuple[Tensor, Tensor, list[str]]:
    (names,) = unpickle(path.with_name("meta"), "fine_label_names")
    columns = unpickle(path, "data", "fine_labels", "filenames")
    return *in_our_order(path, names, *columns), sorted(names)


_DIGEST = "2121847cf1c0da7715cf4b2d71a7d5d9bc059a6f6a8388d9e6689fc326452c57"


def _by_content(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    hashes = np.array([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    return np.lexsort((hashes, labels))


def _order_file(whole: Dataset) -> dict[str, np.ndarray]:
    "What `cifar100_order.npz` holds: each image's place in its class, in order of content."
    arrays = {"classes": np.array(whole.classes)}
    for split in ("train", "test"):
        images, labels = (getattr(whole, f"{split}_{x}").numpy() for x in ("inputs", "labels"))
        places = _by_content(images, labels).argsort() % (len(labels) // 100)
        arrays[split] = places.astype(np.uint16)
    return arrays


def _read_parquet(
    path: Path, column: str, classes: int
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    "The images, their labels, and their file names where the file has any."
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.read_table(file, columns=["img", column])
        cells = table["img"].to_pylist()
        labels = np.array(table[column].to_pylist(), int)
        images = np.empty((len(cells), 32, 32, 3), np.uint8)
        for row, cell in enumerate(cells):
            with Image.open(io.BytesIO(cell["bytes"])) as image:
                if image.size != (32, 32) or not 0 <= labels[row] < classes:
                    raise UsageError(f"row {row} is not one of CIFAR-{classes}'s images")
                images[row] = np.asarray(image.convert("RGB"))
        return images, labels, [cell.get("path") or "" for cell in cells]
    except Exception as error:  # damaged bytes can raise almost anything
        raise unreadable(path, error) from error


def read_split(place: Path, split: str, column: str, classes: int) -> list[np.ndarray]:
    "What the Parquet files of a `split` hold together."
    paths = sorted(place.glob(f"{split}*.parquet"))
    shards = [_read_parquet(path, column, classes) for path in paths]
    return [np.concatenate(parts) for parts in zip(*shards, strict=True)]


def _from_parquet(place: Path) -> tuple[list[Any], list[str]]:
    """The splits and the class names, from files that have no file names to sort by.

    Each class is sorted by a hash of its pixels, which is the same in any layout, and
    `cifar100_order.npz` holds the permutation from that order to ours. It holds no pixels. It also
    has the class names, since Hugging Face's list spells `crab` as `cra`.
    """
    with (resources.files("ocar_repro") / "_data/cifar100_order.npz").open("rb") as file:
        shipped = dict(np.load(file))
    splits = []
    for split in ("train", "test"):
        images, labels, names = read_split(place, split, "fine_label", 100)
        if len(labels) == len(shipped[split]) and (np.bincount(labels) == len(labels) / 100).all():
            starts = np.arange(100).repeat(len(labels) // 100) * (len(labels) // 100)
            order = _by_content(images, labels)[starts + shipped[split]]
        else:
            order = np.lexsort((names, labels))
        splits += [images[order], labels[order]]
    present = np.unique(splits[1])
    if not np.isin(splits[3], present).all():
        raise UsageError(f"{place} has classes with test images but no training images")
    splits[1::2] = [present.searchsorted(labels) for labels in splits[1::2]]
    return list(map(torch.from_numpy, splits)), shipped["classes"][present].tolist()


def _from_pickles(place: Path) -> tuple[list[Any], list[str]]:
    *train, classes = _read_pickle(place / "train")
    *test, _ = _read_pickle(place / "test")
    return [*train, *test], classes


def from_folders(place: Path, source: Source = SOURCE) -> tuple[list[Any], list[str]]:
    "The splits and the class names, from `train/<class>/` and `test/<class>/` at 32 pixels."
    try:
        train, test = list_splits(place / "train", place / "test")
        return [
            *decode_split(place / "train", train, list(train), 32, resize=False),
            *decode_split(place / "test", test, list(train), 32, resize=False),
        ], list(train)
    except UsageError as error:
        raise UsageError(f"{error}. This was read as {source.title}. {OWN_IMAGES}") from error


def load_cifar100(folder: Path | None = None) -> Dataset:
    "Load CIFAR-100, in any of its layouts."
    place = SOURCE.locate(folder)
    is_parquet = not (place / "train").exists()
    if not any(place.glob("test*.parquet" if is_parquet else "test")):
        raise FileNotFoundError(f"{place} holds train but not test, for CIFAR-100. {OWN_IMAGES}")
    if is_parquet:
        splits, classes = _from_parquet(place)
    elif (place / "train").is_file():
        splits, classes = _from_pickles(place)
    else:
        splits, classes = from_folders(place)
    x, y, test_x, test_y = splits
    subset = SOURCE.shortfall(f"{len(y)} + {len(test_y)} images", "50000 + 10000 images")
    dataset = Dataset(x, y, test_x, test_y, classes, subset=subset)
    if is_parquet and not subset and dataset.describe()["sha256"] != _DIGEST:
        warnings.warn(
            f"the images in {place} are not exactly CIFAR-100's, so a seed gives another stream",
            stacklevel=2,
        )
    return dataset
