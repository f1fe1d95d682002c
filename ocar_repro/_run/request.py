"""What a run was asked to do, and the data that it names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.config import Config, Network
from ocar_repro._errors import UsageError
from ocar_repro._run.stream import benchmark_of


@dataclass
class Request:
    "The checked options of one run."

    config: Config
    device: torch.device
    data: Any = None
    test_data: Any = None
    network: Network | None = None
    out: Path | None = None
    stop: int | None = None
    probe: bool = True
    quiet: bool = True
    graphs: bool = False
    on_evaluation: Callable[[dict[str, Any]], object] | None = None
    tensorboard: bool = False


def is_path(data: object) -> bool:
    "Whether `data` is a place on disk. None stands for the benchmark's usual place."
    return data is None or isinstance(data, str | os.PathLike)


def benchmark_for(data: object) -> str:
    "The benchmark for `data`, where none is named."
    if not is_path(data):
        return "tensors"
    return "csv" if str(data).lower().endswith((".csv", ".tsv")) else "cifar100"


def load_data(config: Config, data: Any, test_data: Any = None) -> Dataset:
    "The data set of `config`'s benchmark, from a path or from data in memory."
    load = benchmark_of(config).load
    if config.benchmark == "tensors" and not is_path(data):
        return load(data, test_data, **config.options_of(load))
    if config.benchmark == "tensors" or not is_path(data) or test_data is not None:
        raise UsageError(
            "tensors and Datasets, as data and test_data, go with the benchmark 'tensors'. "
            "Every other benchmark takes a path as data"
        )
    return load(None if data is None else Path(data), **config.options_of(load))
