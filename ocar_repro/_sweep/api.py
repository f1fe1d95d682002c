"""`sweep` and `tune` as Python functions.

They run in this process, so that a method, a network or data can come from a notebook. Their
folders are those of the commands, so either can continue what the other began.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from ocar_repro._build.config import Network, configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.presets import BENCHMARKS
from ocar_repro._build.settings import Settings, checked, choose
from ocar_repro._errors import UsageError
from ocar_repro._limits import Repeats, Seed, Tasks, Workers
from ocar_repro._run import machine
from ocar_repro._run.records import load_runs
from ocar_repro._run.request import benchmark_for, load_data
from ocar_repro._run.runner import run
from ocar_repro._sweep import grid, tuning

Folder = str | os.PathLike[str]
Method = str | Callable[..., Any]


def _require_lists(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise UsageError(f"{name} takes a list, as in {name}=[{value!r:.40}]")


def _require_rereadable(data: object) -> None:
    tasks = data if isinstance(data, list | tuple) else ()
    if any(isinstance(source, Iterator) for source in (data, *tasks)):
        raise UsageError("each run reads the data again, so it cannot be an iterator")


def sweep(
    methods: Sequence[Method],
    *,
    out: Folder,
    seeds: Iterable[int] = (0,),
    set: Settings = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    tuned: Sequence[Folder] = (),
    **options: Any,
) -> pd.DataFrame:
    """Run each method on each seed, one after another, and return their rows of `load_runs`.

    The same call again skips what is finished, and resumes the rest. A run that diverges is left
    out, with a warning.

    Args:
        methods: Names from `ocar methods`, "file.py:function", or your own functions.
        out: Gets a folder `<method>/seed<N>` for each run.
        seeds: As in `range(5)`.
        set: Settings. "key" reaches each method that has it, and "method:key" only that one.
        vary: An ablation, as in `{"memory_size": [50, 200]}`. Several keys give every combination.
        tuned: Folders of `tune`, whose best values are used unless `set` names them.
        options: Any other arguments of `run`, such as `benchmark`, `data` or `network`.
    """
    _require_lists(methods=methods, seeds=seeds, tuned=tuned)
    for split in ("data", "test_data", "validation_data"):
        _require_rereadable(options.get(split))
    seeds = [checked("seed", seed, Seed) for seed in islice(seeds, grid.MOST_SEEDS + 1)]
    if not methods or not 0 < len(seeds) <= grid.MOST_SEEDS:
        raise UsageError(f"a sweep needs a method, and from 1 to {grid.MOST_SEEDS:,} seeds")
    asked = options.pop("benchmark", None) or benchmark_for(options.get("data"))
    benchmark = choose("benchmark", asked, BENCHMARKS)
    variants = grid.variants_of(benchmark, methods, set, vary, [Path(one) for one in tuned])
    for variant in variants:  # so that a mistake shows before the first run
        configure(benchmark, variant.method, settings=variant.settings)
    root = Path(out).expanduser()
    finished = []
    for seed, (method, name, _, settings) in product(dict.fromkeys(seeds), variants):
        folder = root / name / f"seed{seed}"
        try:
            run(benchmark=benchmark, method=method, seed=seed, set=settings, out=folder, **options)
            finished.append(str(folder))
        except FloatingPointError as error:
            warnings.warn(f"{folder} is left out: {error}", stacklevel=2)
    runs = load_runs(root)
    return runs[runs["path"].isin(finished)].reset_index(drop=True)


def tune(
    method: Method = "ocar",
    *,
    out: Folder,
    trials: int = 30,
    search: Mapping[str, tuple[float, float]] | None = None,
    metric: Literal["acc", "aaa"] = "acc",
    seed: int = 100,
    stop_after_task: int | None = None,
    benchmark: str | None = None,
    data: Any = None,
    test_data: Any = None,
    validation_data: Any = None,
    network: Network | str | None = None,
    set: Settings = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Search a method's hyperparameters on validation data, and return the best values.

    They suit `run(set=...)`. The other arguments are those of `run`. Test data is never scored.

    Args:
        out: Holds the study. The same call resumes it, and a larger `trials` extends it.
        search: The ranges, as in `{"lr": (1e-4, 1e-2)}`. By default, one around each real value.
        metric: The final accuracy, "acc", or the average anytime accuracy, "aaa".
        seed: Not one of those that you report.
        stop_after_task: The tasks of a trial. By default four.
    """
    metric = checked("metric", metric, Literal["acc", "aaa"])
    name = network if isinstance(network, str) else None
    schedule = tuning.SCHEDULE_FOR[metric]
    config = configure(benchmark or benchmark_for(data), method, seed, schedule, set, name)
    space = tuning.search_space(config, search)
    trials = checked("trials", trials, Repeats)
    stop = None if stop_after_task is None else checked("stop_after_task", stop_after_task, Tasks)
    place = choose_device(device)
    with machine.computing(None if threads is None else checked("threads", threads, Workers)):
        _, values = tuning.tune(
            config,
            load_data(config, data, test_data, validation_data),
            place,
            space=space,
            tasks=stop,
            metric=metric,
            trials=trials,
            out=Path(out).expanduser(),
            network=None if isinstance(network, str) else network,
            tell=(lambda _: None) if quiet else print,
        )
    return values
