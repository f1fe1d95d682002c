"""Loading MNIST (LeCun, Cortes and Burges), for Split-MNIST and Rotated MNIST.

We found no published protocol for either stream, so these are ours.
"""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.downloads import Source, unreadable
from ocar_repro._errors import UsageError
from ocar_repro._limits import Tasks

_FILES = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
SOURCE = Source(
    "MNIST",
    folders=("MNIST/raw", "mnist/raw", "MNIST", "mnist", "raw"),
    markers=("train-images-idx3-ubyte*",),
    archives={
        f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}.gz": md5
        for name, md5 in _FILES.items()
    },
    inner=".",
    layout="the four *-ubyte files",
)


def _read_idx(path: Path) -> Tensor:
    if not path.exists() and path.with_suffix(".gz").exists():
        path = path.with_suffix(".gz")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        shape = np.frombuffer(data, ">i4", data[3], 4).tolist()
        start = 4 + 4 * data[3]
        if data[:3] != b"\0\0\x08" or len(data) != start + math.prod(shape):
            raise UsageError("it is cut short, or not an IDX file of bytes")
        return torch.tensor(np.frombuffer(data, np.uint8, offset=start)).view(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise unreadable(path, error) from error


def load_mnist(folder: Path | None = None) -> Dataset:
    "Load MNIST, as torchvision stores it."
    place = SOURCE.locate(folder)
    x, y, test_x, test_y = (_read_idx(place / name) for name in _FILES)
    if (len(x), len(test_x)) != (len(y), len(test_y)):
        raise UsageError(f"the images and labels in {place} differ in number")
    has_right_axes = (x.ndim, y.ndim, test_x.ndim, test_y.ndim) == (3, 1, 3, 1)
    if not has_right_axes or (torch.cat([y, test_y]) > 9).any():
        raise UsageError(f"the files in {place} are not images and their labels from 0 to 9")
    subset = SOURCE.shortfall(f"{len(y)} + {len(test_y)} images", "60000 + 10000 images")
    splits = x[..., None], y.long(), test_x[..., None], test_y.long()
    return Dataset(*splits, list("0123456789"), subset=subset)


def _rotate(images: Tensor, tasks: int) -> tuple[Tensor, Tensor]:
    from torchvision.transforms.functional import InterpolationMode, rotate

    domains = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)) % tasks
    turned = torch.empty_like(images)
    for k in range(tasks):  # all of a part's images turn together, as the channels of one
        planes = images[domains == k, :, :, 0]
        rotated = rotate(planes, 180 * k / tasks, InterpolationMode.BILINEAR)
        turned[domains == k] = rotated[..., None]
    return turned, domains


def load_rotated_mnist(folder: Path | None = None, *, tasks: Tasks = 10) -> Dataset:
    """Load Rotated MNIST, which is domain-incremental: every task has all ten digits.

    The images are dealt into `tasks` equal parts, so none is in two tasks. Part k, from 0, is
    turned anticlockwise by 180 k / `tasks` degrees.
    """
    mnist = load_mnist(folder)
    if tasks > len(mnist.test_labels):
        raise UsageError(f"{len(mnist.test_labels)} test images cannot fill tasks={tasks}")
    (x, domains), (test_x, test_domains) = (
        _rotate(images[torch.arange(len(images))], tasks)
        for images in (mnist.train_inputs, mnist.test_inputs)
    )
    splits = x, mnist.train_labels, test_x, mnist.test_labels
    return Dataset(*splits, mnist.classes, (domains, test_domains), mnist.subset)
