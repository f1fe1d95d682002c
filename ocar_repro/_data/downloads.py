"""Finding a standard data set on disk, or downloading it.

A slow host needs most of an hour for CIFAR-100, so what has arrived is kept, and the next request
asks for the rest. Downloads have been tested against a local server only.
"""

import hashlib
import os
import re
import shutil
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from ocar_repro import _files as files
from ocar_repro._data.listing import entries, is_output, require_target
from ocar_repro._errors import UsageError

_SILENT_SECONDS = 10


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _extend(url: str, part: Path) -> None:
    "Add to `part` what it lacks of `url`."
    have = _size(part)
    request = Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(request, timeout=_SILENT_SECONDS)
    except HTTPError as error:
        if have and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it lacks nothing
        raise
    have = have if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    length = response.headers["Content-Length"]
    total = have + int(length) if length else None
    bar = tqdm(desc=part.stem, total=total, initial=have, unit="B", unit_scale=True, disable=None)
    with response, bar, part.open("ab" if have else "wb") as file:
        while chunk := response.read1(1 << 20):
            bar.update(file.write(chunk))
    if total and _size(part) < total:
        raise ConnectionError(f"{part.stem} broke off at {_size(part):,} of {total:,} bytes")


def _complete(url: str, part: Path) -> None:
    "Download `url` into `part`, taking a broken transfer up again for as long as it gets further."
    while True:
        had = _size(part)
        try:
            return _extend(url, part)
        except (OSError, HTTPException):
            if _size(part) <= had:
                raise


def _matches(path: Path, checksum: str) -> bool:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "md5" if len(checksum) == 32 else "sha256")
    return checksum in ("", found.hexdigest())


def _fetch(url: str, checksum: str, path: Path) -> None:
    "`path` appears only once it is whole."
    part = path.with_name(f"{path.name}.part")
    if path.exists():
        if _matches(path, checksum):
            return
        path.replace(part)
    for _ in range(2 if part.exists() else 1):  # what was kept may be at fault
        _complete(url, part)
        if _matches(part, checksum):
            part.replace(path)
            return
        part.unlink()
    raise OSError(f"{path.name} arrived with the wrong checksum")


OWN_IMAGES = 'For your own images, pass benchmark="folder" (--benchmark folder)'
_STANDARD = re.compile(
    r"(cifar-?100?(-python|-batches-py|-parquet)?|mnist|tiny-?imagenet(-200)?|clear(10.*)?)(\.zip|\.tar\.gz)?"
    r"|.*-ubyte\.gz|thumbs\.db|desktop\.ini|lost\+found",
    re.I,
)
_DAMAGED = (EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


def unreadable(path: Path, error: Exception) -> UsageError:
    "The error for a data set's file that cannot be read."
    return UsageError(
        f"cannot read {path}: {error}. Restore it, or move the set away to download it again"
    )


def _foreign(root: Path) -> str | None:
    "The name of something in `root` that is neither a standard set nor a run."
    for entry in entries(root) if root.is_dir() else ():
        if not (
            _STANDARD.fullmatch(entry.name) or (os.path.isdir(entry) and is_output(Path(entry)))
        ):
            return entry.name
    return None


def _name(url: str) -> str:
    return url.rpartition("/")[2]


@dataclass
class Source:
    "Where a data set comes from, and how to recognise it."

    title: str
    folders: tuple[str, ...]  # its usual names; unpacked archives get the first
    markers: tuple[str, ...]  # patterns for something that only the set's own folder holds
    archives: Mapping[str, str]  # each URL's MD5 or SHA-256, if known. Each host has a whole copy
    inner: str  # the set's folder within the unpacked archives
    layout: str
    parquet_folder: str = ""  # for a copy that needs no unpacking

    def locate(self, folder: Path | None) -> Path:
        """The set's folder, downloaded if need be.

        We look in `folder`, or else in `OCAR_DATA`, or else in the user's cache: under the set's
        usual names, in the folder itself, and one level up. A folder that holds anything but
        standard sets is never downloaded into. As `folder` it is refused, since it probably holds
        the user's own images. As `OCAR_DATA` it is passed over for the cache.
        """
        cache = files.cache_folder().resolve()
        root = Path(folder or os.environ.get("OCAR_DATA") or cache).expanduser()
        require_target(root)
        root = root.resolve()
        if place := self._find(root):
            return place
        if root.is_file():
            raise NotADirectoryError(f"{root} is a file: pass the folder that holds {self.title}")
        if root != cache and (other := _foreign(root)):
            if folder:
                raise FileNotFoundError(
                    f"{root} holds {other}, but not {self.title}. {OWN_IMAGES}. To download "
                    f"{self.title}, give a new or empty folder, or none"
                )
            root = cache
        return self._find(root) or self._download(root)

    def _find(self, root: Path) -> Path | None:
        above = [root.parent] if root.is_dir() and root.name in ("train", "test", "val") else []
        for place in [*(root / name for name in self.folders), root, *above]:
            require_target(place)
            if any(any(place.glob(marker)) for marker in self.markers):
                return place
        return None

    def _copies(self, root: Path) -> list[list[str]]:
        "The URLs of each host. A copy that lies in `root` comes first."
        hosts: dict[str, list[str]] = {}
        for url in self.archives:
            hosts.setdefault(urlsplit(url).netloc, []).append(url)
        return sorted(hosts.values(), key=lambda urls: not (root / _name(urls[0])).exists())

    def _download(self, root: Path) -> Path:
        scratch = root / f".download-{self.title}"
        failures = []
        for urls in self._copies(root):
            try:
                scratch.mkdir(parents=True, exist_ok=True)
                with FileLock(root / ".download.lock"):  # runs that start together download once
                    place = self._find(root) or self._install(urls, root, scratch)
                    shutil.rmtree(scratch, ignore_errors=True)
                    return place
            except (OSError, HTTPException) as error:
                failures.append(str(error))
        with suppress(OSError):
            scratch.rmdir()  # if nothing has arrived
        kept = "The same command continues the download. " if scratch.exists() else ""
        raise FileNotFoundError(
            f"{self.title} is not in {root}, and downloading it failed ({'; '.join(failures)}). "
            f"{kept}Unpack {' and '.join(urls)} so that {root / self.folders[0]} holds "
            f"{self.layout}"
        )

    def _install(self, urls: list[str], root: Path, scratch: Path) -> Path:
        "Check and unpack in `scratch`. Only a whole set gets its name, so no part counts as data."
        is_packed = not urls[0].endswith(".parquet")
        target = root / (self.folders[0] if is_packed else self.parquet_folder)
        if target.exists() and any(target.iterdir()):
            raise FileExistsError(f"{target} exists and holds something else")
        paths = [self._obtain(url, root, scratch) for url in urls]
        unpacked = scratch / "unpacked"
        shutil.rmtree(unpacked, ignore_errors=True)
        unpacked.mkdir()
        for path in paths:
            if is_packed:
                _unpack(path, unpacked, is_ours=path.parent == scratch)
            else:
                shutil.copy(path, unpacked)
        target.parent.mkdir(exist_ok=True)
        (unpacked / self.inner if is_packed else unpacked).replace(target)
        return target

    def _obtain(self, url: str, root: Path, scratch: Path) -> Path:
        "The archive of `url`: the one that the user has put in `root`, or else a download."
        if not (theirs := root / _name(url)).exists():
            _fetch(url, self.archives[url], scratch / theirs.name)
            return scratch / theirs.name
        if not _matches(theirs, self.archives[url]):
            raise UsageError(f"{theirs} is cut short or damaged. Replace it, or move it away")
        return theirs

    def shortfall(self, found: str, complete: str) -> str | None:
        "A description of the subset that was `found`, with a warning; None for the whole set."
        if found == complete:
            return None
        message = f"found {found}, not {self.title}'s {complete}"
        warnings.warn(
            f"{message}: results will not compare with published ones. {OWN_IMAGES}", stacklevel=3
        )
        return f"{found}, of {complete}"


def _unpack(archive: Path, folder: Path, is_ours: bool) -> None:
    from torchvision.datasets.utils import extract_archive

    try:
        extract_archive(archive, folder)
    except _DAMAGED as error:  # which only an archive without a known checksum can be
        if is_ours:
            archive.unlink()
        raise OSError(f"{archive} is cut short or damaged: {error}") from error
