"""Summarising runs."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from ocar_repro._benchmarks.arrangement import Arrangement
from ocar_repro._benchmarks.metrics import SCHEDULES
from ocar_repro._build.config import TASK_KNOWLEDGE, configure
from ocar_repro._build.extras import USUAL_EXTRAS
from ocar_repro._build.formats import read_result
from ocar_repro._build.presets import BENCHMARKS, Protocol
from ocar_repro._methods.methods import METHODS

COLUMNS = {  # the field, and the schedules that count
    "Acc": ("acc", SCHEDULES),
    "AAA": ("aaa", ("every", "sparse")),
    "AAA, task ends": ("aaa", ("tasks",)),
    "WC-Acc": ("wc_acc", ("every",)),
    "WC-Acc ≤, sparse": ("wc_acc", ("sparse",)),
    "WC-Acc ≤, task ends": ("wc_acc", ("tasks",)),
    "Probed Acc": ("probed_acc", SCHEDULES),
    "A last": ("a_last", SCHEDULES),
    "A auc": ("a_auc", SCHEDULES),
}
TRANSFER = {
    "Forgetting": ("forgetting", SCHEDULES),
    "Backward transfer": ("backward_transfer", SCHEDULES),
}
COSTS = {"Training (s)": ("train_seconds", SCHEDULES), "Kept (MB)": ("kept_mb", SCHEDULES)}
MEASURES = COLUMNS | TRANSFER | COSTS
_PUBLISHED = {"Acc": "acc", "AAA": "aaa", "WC-Acc": "wc_acc", "Probed Acc": "probed_acc"}
_RULES = ["tasks", "batch_size", "validation", "memory_size", "short_batch", "network", "augment"]
_RULES += ["input_size", "reservoir", *asdict(Arrangement())]
Record = dict[str, Any]


@cache
def _all_published() -> pd.DataFrame:
    with (resources.files("ocar_repro") / "published.csv").open() as file:
        return pd.read_csv(file, index_col="method")


def published(benchmark: str) -> pd.DataFrame:
    "The published means and standard deviations, with their numbers of seeds, by method."
    table = _all_published()
    return table[table["benchmark"] == benchmark].drop(columns="benchmark")


@dataclass(frozen=True)
class Row:
    label: str
    method: str
    records: list[Record]

    def by_seed(self, column: str) -> "pd.Series[float]":
        return self._columns[column]

    @cached_property
    def _columns(self) -> "dict[str, pd.Series[float]]":
        return {column: self._collect(column) for column in MEASURES}

    def _collect(self, column: str) -> "pd.Series[float]":
        field, schedules = MEASURES[column]
        counted = [r for r in self.records if r["eval"] in schedules and r.get(field) is not None]
        counted.sort(key=lambda r: -SCHEDULES.index(r["eval"]))  # the densest comes last, and wins
        return pd.Series({r["seed"]: r[field] for r in counted}, dtype=float)


def recorded(benchmark: str) -> list[Row]:
    "Our own runs at the paper's protocol, whose summary ships with the package."
    with (resources.files("ocar_repro") / "recorded.csv").open() as file:
        runs = pd.read_csv(file).query("benchmark == @benchmark")
    records: Any = runs.astype(object).where(runs.notna(), None).to_dict("records")
    by_label = {group[0]["method"]: group for group in grouped(records, lambda r: r["method"])}
    return [Row(label, label.partition(" (")[0], group) for label, group in by_label.items()]


@dataclass(frozen=True)
class Table:
    title: str
    benchmark: str
    rows: list[Row]
    is_the_paper_s: bool

    @cached_property
    def _published(self) -> dict[Any, Any]:
        return published(self.benchmark).to_dict("index") if self.is_the_paper_s else {}

    def published_seeds(self, method: str) -> str:
        return str(self._published[method]["seeds"])

    def paper(self, method: str) -> dict[str, tuple[float, float]]:
        "The published mean and deviation for each column, where these runs compare with them."
        if (row := self._published.get(method)) is None:
            return {}
        return {c: (row[f], row[f"{f}_sd"]) for c, f in _PUBLISHED.items() if pd.notna(row[f])}


def grouped(records: list[Record], key: Any) -> list[list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(json.dumps(key(record), sort_keys=True), []).append(record)
    return list(groups.values())


def _training(record: Record) -> Record:
    return {k: v for k, v in record["config"].items() if k not in ("seed", "eval", *_RULES)}


def _words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


@cache
def _defaults(benchmark: str, method: str) -> Record:
    if benchmark not in BENCHMARKS:
        return {}
    if method not in METHODS:
        return USUAL_EXTRAS | asdict(BENCHMARKS[benchmark].protocol)
    unknown = {*TASK_KNOWLEDGE, "image_size"}
    usual = USUAL_EXTRAS | configure(benchmark, method).flat()
    return {k: v for k, v in usual.items() if k not in unknown}


def unequal_terms(benchmark: str, rows: list[Row]) -> dict[str, list[str]]:
    "Each setting of the protocol in which `rows` differ, with its value in each of them."
    configs = [
        _defaults(benchmark, row.method) | next(iter(row.records), {}).get("config", {})
        for row in rows
    ]
    names = [*asdict(Protocol()), *USUAL_EXTRAS]
    terms = {name: [str(config.get(name, "")) for config in configs] for name in names}
    return {name: values for name, values in terms.items() if len(set(values)) > 1}


def _by_weights(records: list[Record]) -> list[list[Record]]:
    "A user's first weights may vary with the seed. Two sets of them on one seed are two settings."
    starts = {(r["seed"], str(r["first_weights"])) for r in records if "first_weights" in r}
    if len(starts) == len({seed for seed, _ in starts}):
        return [records]
    marked = [
        r | {"config": r["config"] | {"first_weights": r.get("first_weights")}} for r in records
    ]
    return grouped(marked, _training)


def _rows(records: list[Record]) -> list[Row]:
    "One method's rows, labelled by the settings that differ from the defaults or between them."
    method = records[0]["method"]
    groups = [part for group in grouped(records, _training) for part in _by_weights(group)]
    settings = [_training(group[0]) for group in groups]
    first = dict(_defaults(records[0]["benchmark"], method))
    varied = {k for ours in settings for k, v in ours.items() if first.setdefault(k, v) != v}
    odd = [_words({k: v for k, v in ours.items() if k in varied}) for ours in settings]
    if len(set(odd)) < len(odd):  # then some rows have a setting that others lack
        varied |= {key for key in first if not all(key in ours for ours in settings)}
        odd = [_words({k: v for k, v in ours.items() if k in varied}) for ours in settings]
    labels = [f"{method} ({words})" if words else method for words in odd]
    return [Row(label, method, group) for label, group in zip(labels, groups, strict=True)]


def _table(records: list[Record]) -> Table:
    first = records[0]
    benchmark, config, data = first["benchmark"], first["config"], first["data"]
    usual = asdict(BENCHMARKS[benchmark].protocol) if benchmark in BENCHMARKS else {}
    usual |= BENCHMARKS[benchmark].extras if benchmark in BENCHMARKS else {}
    usual["augment"] = benchmark in ("folder", "csv")
    odd = {k: config[k] for k in _RULES[1:] if k in config and config[k] != usual.get(k)}
    if isinstance(order := odd.get("class_order"), list):  # which may be long
        digest = hashlib.sha256(repr(order).encode()).hexdigest()[:6]
        odd["class_order"] = " ".join(map(str, order[:5])) + f" … ({digest})" * (len(order) > 5)
    notes = [f"{first['tasks']} of {config['tasks']} tasks", _words(odd)]
    notes += [f"a subset ({data['subset']})"] if "subset" in data else []
    notes += [f"data {data['sha256'][:8]}"] if benchmark in ("folder", "csv", "tensors") else []
    whole = first["tasks"] == config["tasks"] == usual.get("tasks") and "subset" not in data
    rows = [row for runs in grouped(records, lambda r: r["method"]) for row in _rows(runs)]
    places = {method: index for index, method in enumerate(METHODS)}
    rows.sort(key=lambda row: (places.get(row.method, len(places)), row.label))
    return Table(", ".join([benchmark, *filter(None, notes)]), benchmark, rows, whole and not odd)


MOST_RUNS = 100_000


class _Data(BaseModel, strict=True):
    sha256: str


class _Config(BaseModel, strict=True):
    tasks: int


class _Usable(BaseModel, strict=True):
    "What a report reads of a record."

    benchmark: str
    method: str
    seed: int
    tasks: int
    eval: str
    acc: float
    aaa: float | None
    wc_acc: float | None
    probed_acc: float | None
    train_seconds: float | None = None
    kept_mb: float | None = None
    test_accuracy: list[list[float]]
    config: _Config
    data: _Data


def _read(path: Path) -> Record | None:
    "Other tools write a `result.json` too, and one of those must not cost the whole report."
    try:
        record = read_result(path)
        _Usable.model_validate(record)
        if record["eval"] in SCHEDULES:
            return record | {"path": str(path.parent)}
        reason = f"{path} has the unknown schedule {record['eval']!r}"
    except ValidationError as error:
        reason = f"{path} is damaged: see its {'.'.join(map(str, error.errors()[0]['loc']))}"
    except (ValueError, OSError) as error:
        reason = str(error)
    except RecursionError:
        reason = f"{path} was not written by ocar_repro"
    warnings.warn(f"left out of the report: {reason}", stacklevel=3)
    return None


def summarise(folder: Path) -> list[Table]:
    "The tables of the finished runs in or below `folder`."
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    paths = sorted(islice(folder.rglob("result.json"), MOST_RUNS + 1))
    if len(paths) > MOST_RUNS:
        raise ValueError(f"{folder} holds over {MOST_RUNS:,} runs: report on a part of it")
    if not (records := [record for path in paths if (record := _read(path))]):
        raise FileNotFoundError(f"{folder} holds no finished run (no result.json of ours)")

    def rules(record: Record) -> list[Any]:
        settings = [record["config"].get(key) for key in _RULES]
        return [record["benchmark"], record["data"], record["tasks"], *settings]

    return [_table(group) for group in grouped(records, rules)]
