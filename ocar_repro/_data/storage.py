"""Decoded images on disk, and their cache.

Decoded images all have one shape, so a file of them needs no index. Up to 256 MB is simply loaded,
which covers CIFAR-100. Anything larger stays on disk and is read by rows, so memory does not grow
with the data set.
"""

import hashlib
import math
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ocar_repro import _files as files
from ocar_repro._errors import UsageError

_LARGEST_IN_MEMORY = 256_000_000  # bytes
MOST_IMAGES = 20_000_000  # ImageNet-21k has 14 million
MOST_CLASSES = 100_000  # and 21,841


class _Reader:
    "An open file, which is closed with the last `DiskImages` that shares it."

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, file.close)


@dataclass(frozen=True)
class DiskImages:
    "Some `rows` of a file of equal images. Indexing reads them into a tensor."

    reader: _Reader
    rows: Tensor
    image_shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.image_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> Tensor:
        rows = self.rows[index].tolist()
        file = self.reader.file
        images = torch.empty(len(rows), *self.image_shape, dtype=self.dtype)
        for row, image in zip(rows, images.numpy(), strict=True):
            file.seek(row * image.nbytes)
            if len(data := file.read(image.nbytes)) < image.nbytes:
                raise OSError(f"{file.name} was cut short while in use: run the command again")
            image.data.cast("B")[:] = data
        return images


Images = Tensor | DiskImages


def open_images(file: IO[bytes], shape: tuple[int, ...], dtype: torch.dtype) -> Images:
    "The images in `file`, which is closed when they no longer need it."
    images = DiskImages(_Reader(file), torch.arange(shape[0]), shape[1:], dtype)
    return images if math.prod(shape) * dtype.itemsize > _LARGEST_IN_MEMORY else images[images.rows]


def subset(images: Images, chosen: Tensor) -> Images:
    "`images[chosen]`, without reading what is on disk."
    return (
        images[chosen] if isinstance(images, Tensor) else replace(images, rows=images.rows[chosen])
    )


@dataclass(frozen=True)
class JoinedImages:
    "The `first` images and then the `second`, of which some are on disk."

    first: Images
    second: Images

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.first.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: Tensor) -> Tensor:
        images = torch.empty(len(index), *self.shape[1:], dtype=self.dtype)
        is_first = index < len(self.first)
        images[is_first] = self.first[index[is_first]]
        images[~is_first] = self.second[index[~is_first] - len(self.first)]
        return images


def joined(first: Images, second: Images) -> Tensor | JoinedImages:
    "One after the other, without reading what is on disk."
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.cat([first, second])
    return JoinedImages(first, second)


def _scratch_folder() -> Path:
    "/tmp may be memory, so the cache folder comes first."
    with suppress(OSError):
        files.cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=files.cache_folder()).close()
        return files.cache_folder()
    return Path(tempfile.gettempdir())


def scratch_file() -> IO[bytes]:
    "A file that vanishes when closed."
    return tempfile.TemporaryFile(dir=_scratch_folder())


def require_room(shape: tuple[int, ...], itemsize: int = 1) -> None:
    "Refuse images of `shape` before they fill the disk."
    needed = math.prod(shape) * itemsize
    folder = _scratch_folder()
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{shape[0]:,} images of {'×'.join(map(str, shape[1:]))} take {needed / 1e9:,.1f} GB, "
            f"but {folder} has {free / 1e9:,.1f} GB free. Make room, or use a smaller image_size"
        )


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:16]


def _write(images: Iterable[np.ndarray], file: IO[bytes]) -> None:
    checksum = hashlib.sha256()
    for image in images:
        file.write(data := image.tobytes())
        checksum.update(data)
    file.write(checksum.digest())


def _is_whole(path: Path, size: int) -> bool:
    if not path.exists():
        return False
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, 1 << 22):
            checksum.update(file.read(min(1 << 22, size - start)))
        return file.read() == checksum.digest()


def cached(
    key: object,
    sources: Sequence[Path],
    shape: tuple[int, ...],
    decode: Callable[[], Iterable[np.ndarray]],
    dtype: torch.dtype = torch.uint8,
) -> Images:
    """Cache the values of `shape` that `decode` yields from `sources`, once for each `key`.

    The file is in the user's cache folder, because the data folder may be read-only. Its name holds
    the size and times of every source, so any change is noticed. It ends with a checksum, so a file
    that was damaged or cut short is decoded again.
    """
    stamps = ((str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in sources)
    folder = files.cache_folder() / "decoded"
    stem = _digest([(key, shape[1:])])
    path = folder / f"{stem}-{_digest(stamps)}.v3"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{stem}.lock"):  # runs that start together decode once
            if not _is_whole(path, math.prod(shape) * dtype.itemsize):
                for outdated in folder.glob(f"*{stem}-*"):
                    outdated.unlink()
                require_room(shape, dtype.itemsize)
                with files.replacing(path) as draft:
                    _write(decode(), draft)
            return open_images(path.open("rb"), shape, dtype)
    except OSError as error:
        warnings.warn(f"the decoded images could not be cached: {error}", stacklevel=2)
    require_room(shape, dtype.itemsize)
    file = scratch_file()
    _write(decode(), file)
    return open_images(file, shape, dtype)
