"""What a run was asked to do, and the data that it names."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.config import Config, Network
from ocar_repro._build.own_method import load_function
from ocar_repro._data.randomness import fixed_randomness
from ocar_repro._errors import UsageError
from ocar_repro._run.stream import benchmark_of


@dataclass
class Request:
    "The checked options of one run."

    config: Config
    device: torch.device
    data: Any = None
    test_data: Any = None
    validation_data: Any = None
    network: Network | None = None
    out: Path | None = None
    stop: int | None = None
    probe: bool = True
    quiet: bool = True
    graphs: bool = False
    on_evaluation: Callable[[dict[str, Any]], object] | None = None
    tensorboard: bool = False
    log_steps: bool = False


def is_path(data: object) -> bool:
    "Whether `data` is a place on disk. None stands for the benchmark's usual place."
    return data is None or isinstance(data, str | os.PathLike)


def names_a_function(data: object) -> bool:
    "Whether `data` is of the form `file.py:function`."
    return is_path(data) and str(data).rpartition(":")[0].lower().endswith(".py")


def benchmark_for(data: object) -> str:
    "The benchmark for `data`, where none is named."
    if not is_path(data) or names_a_function(data):
        return "tensors"
    return "csv" if str(data).lower().endswith((".csv", ".tsv")) else "cifar100"


_SPLITS = "data", "test_data", "validation_data"


def _splits_from(name: str) -> dict[str, Any]:
    "What the function `name` returns: the data, or a dict of `_SPLITS`."
    with fixed_randomness({}):  # each process of a sweep must get the same data
        function, _ = load_function(name)
        returned = function()
    splits = dict(returned) if isinstance(returned, Mapping) else {"data": returned}
    if splits.get("data") is None or not splits.keys() <= set(_SPLITS):
        raise UsageError(f"{name} must return the data, or a dict of {', '.join(_SPLITS)}")
    return splits


def load_data(
    config: Config, data: Any, test_data: Any = None, validation_data: Any = None
) -> Dataset:
    "The data set of `config`'s benchmark, from a path, a function's name or data in memory."
    load = benchmark_of(config).load
    given = zip(_SPLITS[1:], (test_data, validation_data), strict=True)
    splits = {name: split for name, split in given if split is not None}
    if is_path(data) and str(data).lower().endswith(".py"):
        raise UsageError(f"name the function too, as in {data}:my_data")
    is_in_memory = not is_path(data) or names_a_function(data)
    if is_in_memory != (config.benchmark == "tensors") or (splits and not is_in_memory):
        raise UsageError(
            "tensors, Datasets and file.py:function, as data, test_data and validation_data, go "
            "with the benchmark 'tensors'. Every other benchmark takes a path as data"
        )
    if not is_in_memory:
        return load(None if data is None else Path(data), **config.options_of(load))
    own = _splits_from(str(data)) if names_a_function(data) else {"data": data}
    if twice := own.keys() & splits.keys():
        raise UsageError(f"{data} returns {min(twice)} too: give it once")
    return load(**own, **splits, **config.options_of(load))
