"""A run's folder: its record and its checkpoint.

A finished run is `result.json` and `curve.csv`, and `checkpoint.pt` holds all that is needed to
go on. A folder belongs to one configuration on one data set, and to one process at a time.
"""

import gzip
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from ocar_repro._build.config import EARLIER_DEFAULTS, Config
from ocar_repro._build.extras import with_usual_values
from ocar_repro._build.formats import (
    CHECKPOINT_FORMAT,
    LEADING,
    METRICS,
    ForeignFile,
    as_checkpoint,
    read_result,
)
from ocar_repro._errors import UsageError
from ocar_repro._files import load_tensors, replacing, save_json, save_tensors
from ocar_repro._run.code_versions import CODE_KEYS


def read_curve(folder: Path, tasks: int) -> pd.DataFrame:
    "The curve of a run of `tasks` tasks, from `curve.csv` or else `curve.csv.gz`."
    plain = folder / "curve.csv"
    packed = folder / "curve.csv.gz"
    path = packed if packed.exists() and not plain.exists() else plain
    with suppress(EOFError, ValueError, LookupError, gzip.BadGzipFile, zlib.error):
        text = gzip.decompress(path.read_bytes()) if path is packed else path.read_bytes()
        curve = pd.read_csv(BytesIO(text))
        if text.endswith(b"\n") and curve.iloc[-1][["train_task", "eval_task"]].eq(tasks).all():
            return curve
    raise UsageError(f"{path} is cut short. The command that made it rebuilds it")


def load_runs(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each finished run in or below `folder`.

    The columns are the fields of `result.json`, nested ones as `config.lr`, and the run's `path`.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    records = []
    for path in sorted(root.rglob("result.json")):
        try:
            records.append(read_result(path) | {"path": str(path.parent)})
        except ForeignFile as error:
            warnings.warn(f"{error}, and is left out", stacklevel=2)
    by_class = [record.pop("class_accuracy", None) for record in records]  # not a column a class
    runs = pd.json_normalize(records).assign(class_accuracy=pd.Series(by_class, dtype=object))
    columns = list(dict.fromkeys([*LEADING, *runs.columns, "path"]))
    return runs.reindex(columns=columns).astype(dict.fromkeys(METRICS, float))


def _stored_in(path: Path) -> dict[str, Any] | None:
    result = path / "result.json"
    checkpoint = path / "checkpoint.pt"
    with suppress(OSError, UsageError):  # `RunFolder` will say what is wrong with it
        if result.exists():
            return read_result(result)
        return as_checkpoint(checkpoint, load_tensors(checkpoint))
    return None


def as_it_began(config: Config, path: Path) -> Config:
    "`config`, with any earlier default that the run in the folder `path` began under."
    stored = _stored_in(path) if config.method.name in EARLIER_DEFAULTS else None
    return config.continuing(stored["config"], stored.get("given", ())) if stored else config


def stored_buffer_size(config: Config, path: Path) -> int | None:
    "The buffer's size that `memory_mb` gave the run in the folder `path`, if it has begun."
    stored = _stored_in(path) if config.extras.memory_mb else None
    has_begun = stored and stored.get("progress", {}).get("batches") != 0
    return stored["config"]["memory_size"] if stored and has_begun else None


class RunFolder:
    """The files of the run whose `config` and `data` are in `identity`.

    `earlier` holds the digests by which an earlier release knew the user's code.
    """

    def __init__(
        self, path: Path, identity: dict[str, Any], earlier: Mapping[str, str] | None = None
    ) -> None:
        self.path = path
        self.identity = identity
        self.earlier = earlier or {}
        self.began_with: dict[str, str] = {}  # those of a run that such a release began
        self.is_unverified = False  # whether they are all that was found to compare with
        self.result_path = path / "result.json"
        self.checkpoint_path = path / "checkpoint.pt"
        self.curve_path = path / "curve.csv"
        self.steps_path = path / "steps.csv"

    def has_whole_curve(self, tasks: int) -> bool:
        "Whether the stored curve reaches the end of task `tasks`."
        with suppress(OSError, UsageError):
            return not read_curve(self.path, tasks).empty
        return False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        "Lock the folder. The system ends the lock with the process, even after `kill -9`."
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"--out {self.path} is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(f"{self.path} is in use by another run") from None
        with lock:
            yield

    def _ours(self, stored: dict[str, Any]) -> dict[str, Any]:
        "`stored`, unless it belongs to another configuration or to other data."
        # A setting that a later version adds must not make earlier runs foreign.
        ours = with_usual_values(self.identity["config"])
        theirs = with_usual_values(stored["config"] | stored.get("continued_with", {}))
        if ours["memory_mb"]:  # which decides it
            del ours["memory_size"]
        reasons = [
            f"{key} is {theirs[key]}, not {value}"
            for key, value in ours.items()
            if theirs.get(key, value) not in (value, self.earlier.get(key, value))
        ]
        hint = ""
        if reasons and all(reason.startswith("method_code ") for reason in reasons):
            hint = "Your method's code, or a value that it reads, may have changed. "
        their_code = stored.get("network_code", self.identity.get("network_code"))
        our_code = self.identity.get("network_code", their_code)
        if not reasons and their_code != our_code:
            reasons = [f"network_code is {their_code}, not {our_code}"]
            hint = "The network may compute something else. "
        if not reasons and stored["data"] != self.identity["data"]:
            reasons = ["its data differs"]
        if reasons:
            raise FileExistsError(
                f"{self.path} holds a different configuration ({'; '.join(reasons)}). "
                f"{hint}Choose another --out"
            )
        for key in CODE_KEYS:
            if key in ours and stored["config"].get(key, ours[key]) != ours[key]:
                self.began_with[key] = stored["config"][key]
                self.is_unverified = theirs[key] != ours[key]
        return stored

    def recorded(self) -> dict[str, Any]:
        """The identity as it is written.

        A run keeps the digests that it began with, so that no report takes it for today's code.
        Today's stand beside them, so that a later edit is noticed.
        """
        if not self.began_with:
            return self.identity
        config = self.identity["config"]
        continued_with = {key: config[key] for key in self.began_with}
        return self.identity | {
            "config": config | self.began_with,
            "continued_with": continued_with,
        }

    def result(self) -> dict[str, Any] | None:
        "The stored result, if any. That of another run raises FileExistsError."
        return self._ours(read_result(self.result_path)) if self.result_path.exists() else None

    def checkpoint(self) -> dict[str, Any] | None:
        "The stored checkpoint, if any. That of another run raises FileExistsError."
        path = self.checkpoint_path
        if not path.exists():
            return None
        try:
            contents = load_tensors(path)
        except UsageError as error:
            raise UsageError(f"{error}. Restore it, or move it away to start again") from error
        contents = as_checkpoint(path, contents)
        # A run that failed on its first batch has nothing to protect.
        return None if contents["progress"].get("batches") == 0 else self._ours(contents)

    def save_checkpoint(
        self, learner: dict[str, Any], progress: dict[str, Any], **more: Any
    ) -> None:
        "Replace the checkpoint. `more` are further top-level keys."
        state = {"format": CHECKPOINT_FORMAT, "learner": learner, "progress": progress}
        save_tensors(state | more | self.recorded(), self.checkpoint_path)

    def save_result(self, result: dict[str, Any], curve: pd.DataFrame) -> None:
        "Write the record of a finished run."
        with replacing(self.curve_path) as file:
            curve.to_csv(file, index=False, lineterminator="\n")
        save_json(result, self.result_path)  # last, since it marks the run as finished
