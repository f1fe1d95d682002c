"""Files that survive a crash."""

import glob
import json
import os
import re
import shutil
import sys
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

import torch
from platformdirs import user_cache_path


def cache_folder() -> Path:
    "Where downloads, decoded images and compiled kernels are kept."
    return user_cache_path("ocar_repro")


_ARCHIVES = {b"task_train_seconds": "a run's checkpoint", b"blueprint": "a saved learner"}
_RECORDS = {"test_accuracy": "a run's result", "timings": "a benchmark's timings"}


def _kind(path: Path) -> str | None:
    "None for a file with nothing to lose: one that is empty, or an archive cut short."
    with path.open("rb") as file:
        if not (start := file.read(4)):
            return None
    if start == b"PK\3\4":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            parts = {name.partition("/")[2]: name for name in archive.namelist()}
            if (
                "archive_format" in parts
                or "serialized_exported_program.json" in archive.namelist()
            ):
                return "an exported predictor"
            keys = archive.read(parts["data.pkl"]) if "data.pkl" in parts else b""
            return next((kind for key, kind in _ARCHIVES.items() if key in keys), "another archive")
        return None
    with suppress(ValueError, RecursionError):
        keys = json.loads(path.read_bytes()) if start[:1] == b"{" else b""
        return next((kind for key, kind in _RECORDS.items() if keys and key in keys), "plain data")
    return None


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":  # where an open file cannot be deleted anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    "A file that takes the place of `path` once it is complete."
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only or no ordinary file: name another")
    for earlier in target.parent.glob(f".{glob.escape(target.name)}.*.draft"):
        with suppress(OSError):
            with earlier.open("rb") as file:
                _lock(file)
            if earlier.stat().st_size:  # or its writer may be about to lock it
                earlier.unlink()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            with suppress(OSError):  # some file systems have neither locks nor modes
                _lock(file)
            with suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if target.exists() and (kind := _kind(target)) and kind != _kind(draft):
                raise FileExistsError(
                    f"{path} holds {kind}, which would be lost: name another file"
                )
            if sys.platform != "win32":  # while it is still locked
                draft.replace(target)
        if sys.platform == "win32":
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def save_json(contents: object, path: Path) -> None:
    with replacing(path) as file:
        file.write(json.dumps(contents, indent=1, allow_nan=False).encode() + b"\n")


def require_plain(value: object, name: str) -> None:
    "Refuse now what `load_tensors` would refuse later."
    if type(value) in (dict, OrderedDict) and isinstance(value, dict):
        for key, item in value.items():
            require_plain(key, f"a key of {name}")
            require_plain(item, f"{name}[{key!r}]")
    elif type(value) in (list, tuple, set, torch.Size) and isinstance(value, Iterable):
        for item in value:
            require_plain(item, name)
    elif not isinstance(value, torch.Tensor) and type(value) not in (
        int,
        float,
        bool,
        str,
        NoneType,
    ):
        kind = type(value).__name__
        raise ValueError(f"{name} holds a {kind}: only tensors and plain values can be saved")


def save_tensors(contents: dict[str, Any], path: Path) -> None:
    "Write `contents` to `path`, whole or not at all."
    try:
        with replacing(path) as file:
            torch.save(contents, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise OSError(f"could not write {path}: is the disk full?") from error


def load_tensors(path: Path) -> dict[str, Any]:
    "What `save_tensors` wrote, on the CPU."
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except Exception as error:  # damaged bytes can raise almost anything
        raise ValueError(f"{path} is damaged") from error


def as_cell(text: str) -> str:
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(
        r"[-+][0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text
    )
    return f"'{text}" if is_formula else text
