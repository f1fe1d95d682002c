"""Atomic writes and checked reads, so that a killed process never leaves half a file.

Every file that the package keeps is written beside its target, flushed to the disk, and renamed.
A rename within a folder is atomic, so a reader finds the old file or the new one.
"""

import glob
import json
import os
import re
import shutil
import sys
import uuid
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

import torch
from platformdirs import user_cache_path

from ocar_repro._errors import UsageError


def cache_folder() -> Path:
    "Where downloads, decoded images and compiled kernels are kept."
    return user_cache_path("ocar_repro")


# Each kind of file that we write is known by these keys at its top level.
_TENSOR_FILES = {
    "a run's checkpoint": {"format", "learner", "progress"},
    "a saved learner": {"format", "learner", "blueprint"},
}
_JSON_FILES = {"a run's result": {"test_accuracy"}, "a benchmark's timings": {"timings"}}


def _kind_by_keys(contents: object, kinds: dict[str, set[str]], otherwise: str) -> str:
    keys = set(contents) if isinstance(contents, dict) else set()
    return next((kind for kind, needed in kinds.items() if needed <= keys), otherwise)


def _kind_of_archive(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            parts = {name.partition("/")[2]: name for name in names}
            if "archive_format" in parts or "serialized_exported_program.json" in names:
                return "an exported predictor"
            if "data.pkl" not in parts:
                return "another archive"
            archive.read(parts["data.pkl"])  # for its checksum
    except zipfile.BadZipFile:
        return None
    try:  # mapped, so that the tensors themselves are not read
        contents = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # another program's file can raise almost anything
        return "another archive"
    return _kind_by_keys(contents, _TENSOR_FILES, "another archive")


def _kind(path: Path) -> str | None:
    "What `path` holds, in words. None if it has nothing to lose: it is empty, or cut short."
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        return None
    if start == b"PK\3\4":
        return _kind_of_archive(path)
    if not start.startswith(b"{"):
        return "plain data"
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    return _kind_by_keys(contents, _JSON_FILES, "plain data")


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":  # where an open file cannot be deleted anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_dead_drafts(target: Path) -> None:
    "A writer holds a lock on its draft, so one that we can lock was left by a dead process."
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*.draft"):
        with suppress(OSError):
            with draft.open("rb") as file:
                _lock(file)
            if draft.stat().st_size:  # or its writer may be about to lock it
                draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An atomic write: a file that takes the place of `path` once it is complete.

    It gets the old file's permissions, and a link still leads to it. A file is never replaced by
    one of another kind, such as a saved learner by its export.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only or no ordinary file: name another")
    _remove_dead_drafts(target)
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
    "Write `contents` to `path` as JSON, whole or not at all."
    with replacing(path) as file:
        file.write(json.dumps(contents, indent=1, allow_nan=False).encode() + b"\n")


_PLAIN_TYPES = (int, float, bool, str, NoneType, torch.Tensor, torch.nn.Parameter)


def _loads_again(value: object) -> bool:
    try:
        torch.save(value, file := BytesIO())
        torch.load(BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except Exception:  # an object's own pickling can raise anything
        return False
    return True


def require_plain(value: object, name: str) -> None:
    "Refuse now what `load_tensors` would refuse later."
    if type(value) in (dict, OrderedDict, Counter) and isinstance(value, dict):
        for key, item in value.items():
            require_plain(key, f"a key of {name}")
            require_plain(item, f"{name}[{key!r}]")
    elif type(value) in (list, tuple, set) and isinstance(value, Iterable):
        for item in value:
            require_plain(item, name)
    elif type(value) not in _PLAIN_TYPES and not _loads_again(value):
        kind = type(value).__name__
        raise UsageError(
            f"{name} holds a {kind}, which torch.load refuses with weights_only=True: "
            "save tensors and plain values"
        )


def save_tensors(contents: dict[str, Any], path: Path) -> None:
    "Write `contents` to `path`, whole or not at all."
    try:
        with replacing(path) as file:
            torch.save(contents, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise OSError(f"could not write {path}: is the disk full?") from error


def load_tensors(path: Path) -> dict[str, Any]:
    """What `save_tensors` wrote, on the CPU.

    `torch.load` does not read the archive's checksums, so a flipped bit would load as a wrong
    weight. They are checked first. Only tensors and plain values load, so a file cannot run code.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise UsageError("a checksum is wrong")
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # damaged bytes can raise almost anything
        raise UsageError(f"{path} is damaged") from error


def as_cell(text: str) -> str:
    "`text` for a CSV file, marked as text if a spreadsheet would run it as a formula."
    starts_like_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    is_number = re.fullmatch(r"[-+][0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text)
    return f"'{text}" if starts_like_formula and not is_number else text
