"""A grid of runs."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ocar_repro._build.config import TASK_KNOWLEDGE, configure, known_settings
from ocar_repro._build.extras import OF_THE_OPTIMISER
from ocar_repro._build.named_network import find_network
from ocar_repro._build.own_method import Method, find_method
from ocar_repro._build.presets import BENCHMARKS
from ocar_repro._build.settings import choose, keywords, pairs
from ocar_repro._run.records import RunFolder, as_it_began
from ocar_repro._run.runner import answers, load_data
from ocar_repro._run.stream import settle
from ocar_repro._run.tensorboard import require_tensorboard

MOST_SEEDS, _MOST_VARIANTS = 10_000, 1000


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    arguments: list[str]  # of `ocar`
    is_finished: bool

    def file_in(self, logs: Path, suffix: str) -> Path:
        return logs / f"{self.folder.parent.name}-{self.folder.name}.{suffix}"


def in_fleets(jobs: Sequence[Job], size: int, places: int = 1) -> list[list[Job]]:
    "Groups of at most `size` jobs, and small enough that each of `places` gets one."
    count = max(min(places, len(jobs)), math.ceil(len(jobs) / size))
    return [list(jobs[len(jobs) * n // count : len(jobs) * (n + 1) // count]) for n in range(count)]


def command_of(fleet: Sequence[Job]) -> list[str]:
    "The arguments of `ocar` that run these jobs in one process."
    if len(fleet) == 1:
        return fleet[0].arguments
    return ["_fleet", *(json.dumps(job.arguments) for job in fleet)]


def parse_seeds(text: str) -> list[int]:
    "The seeds in a list such as `0-4,100`."
    seeds: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        ends = re.fullmatch(r"(\d{1,38})(?:-(\d{1,38}))?", part)
        if not ends or (span := int(ends[2] or ends[1]) - int(ends[1])) < 0:
            raise ValueError(f"bad seeds {text!r}: write them as in 0-4 or 0,1,7")
        if len(seeds) + span >= MOST_SEEDS:
            raise ValueError(f"bad seeds {text!r}: a sweep takes at most {MOST_SEEDS:,}")
        seeds += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return list(dict.fromkeys(seeds))


def _share_out(benchmark: str, methods: dict[str, Method], settings: Any) -> dict[str, list[str]]:
    "`key=value` goes to each method that has the key, and `method:key=value` to that one."
    known = {typed: known_settings(benchmark, method) for typed, method in methods.items()}
    shares: dict[str, list[tuple[str, str, str]]] = {typed: [] for typed in methods}
    for text, value in pairs(settings):
        owner, _, key = text.rpartition(":")
        owners = [choose("method in this sweep", owner, methods)] if owner else list(methods)
        choose("setting", key, {name: None for typed in owners for name in known[typed]})
        for typed in owners:
            with suppress(ValueError):
                shares[typed].append((owner, choose("setting", key, known[typed]), value))

    def winning(share: list[tuple[str, str, str]]) -> list[str]:
        own = {key for owner, key, _ in share if owner}
        return [f"{key}={value}" for owner, key, value in share if owner or key not in own]

    return {typed: winning(share) for typed, share in shares.items()}


def _variants(
    benchmark: str, methods: dict[str, Method], fixed: Any, varied: Any
) -> list[tuple[str, str, list[str]]]:
    "Each method with each combination of the `varied` values: its name, a suffix, its settings."
    shares, axes, variants = _share_out(benchmark, methods, fixed), [], []
    for key, values in pairs(varied):
        if not (listed := dict.fromkeys(filter(None, map(str.strip, values.split(","))))):
            raise ValueError(f"--vary {key} lists no values: write them as in {key}=1,2")
        axes.append([f"{key}={value}" for value in listed])
    if math.prod(map(len, axes)) > _MOST_VARIANTS:
        raise ValueError(f"--vary gives over {_MOST_VARIANTS:,} combinations")
    for combination in product(*axes):
        for typed, words in _share_out(benchmark, methods, combination).items():
            suffix = "".join("-" + re.sub(r"[^\w.=-]", "_", word) for word in words)
            if (variant := (typed, suffix, shares[typed] + words)) not in variants:
                variants.append(variant)  # a method without these settings runs once
    if len({(typed, suffix.lower()) for typed, suffix, _ in variants}) < len(variants):
        raise ValueError("two values of --vary would share a folder: sweep them apart")
    return variants


def _tuned(benchmark: str, methods: dict[str, Method], studies: Sequence[Path]) -> dict[str, Any]:
    "For each method that has a study, the hyperparameters and the optimiser of its best trial."
    from ocar_repro._sweep.tuning import found_by

    tuned, by_name = {}, {method.name: typed for typed, method in methods.items()}
    for folder in studies:
        fixed, best = found_by(folder)
        if fixed["benchmark"] != benchmark:
            raise ValueError(f"{folder} was tuned on {fixed['benchmark']}, not on {benchmark}")
        if (typed := by_name.get(fixed["method"])) is None:
            raise ValueError(f"{folder} tuned {fixed['method']}, which --methods does not name")
        if typed in tuned:
            raise ValueError(f"two studies tuned {fixed['method']}: give one")
        own = keywords(methods[typed].build, after=1).keys() - TASK_KNOWLEDGE | OF_THE_OPTIMISER
        tuned[typed] = {k: v for k, v in fixed.items() if k in own and v is not None} | best
    return tuned


def plan(
    *, benchmark: str, methods: Sequence[str], seeds: Sequence[int], out: Path, **run: Any
) -> list[Job]:
    "The grid, a seed at a time. `run` holds further options of `ocar run`."
    benchmark, settings = choose("benchmark", benchmark, BENCHMARKS), run.pop("set", None)
    found = {m if ":" in m else find_method(m).name: None for m in methods}
    chosen = {typed: find_method(typed) for typed in found}
    names = {typed: re.sub(r"[^\w.-]", ".", method.name) for typed, method in chosen.items()}
    if len({name.lower() for name in names.values()}) < len(names):
        raise ValueError("two of these methods have the same name: rename a file or a function")
    variants = _variants(benchmark, chosen, settings, run.pop("vary", None))
    tuned = _tuned(benchmark, chosen, run.pop("tuned", None) or ())
    for typed, _, words in variants:
        given = {word.partition("=")[0] for word in words}  # what the user sets comes first
        words += [f"{k}={v}" for k, v in tuned.get(typed, {}).items() if k not in given]
    network, datasets, jobs = run.get("network") and find_network(run["network"]), {}, []
    if network:
        network.build(2)  # any weights are downloaded here, once
    if run.get("tensorboard"):
        require_tensorboard(out)
    flags = [
        f"--{option.replace('_', '-')}" + ("" if value is True else f"={value}")
        for option, value in run.items()
        if value not in (None, False)
    ]
    for seed in seeds:
        for typed, suffix, words in variants:
            config = configure(benchmark, typed, seed, run.get("eval", "sparse"), words, network)
            name = names[typed] + suffix
            if (key := repr(config.options)) not in datasets:
                datasets[key] = (data := load_data(config, run.get("data"))), data.describe()
            dataset, described = datasets[key]
            config, stream = settle(config, dataset, run.get("stop_after_task"))
            folder, finished = out.expanduser().resolve() / name / f"seed{seed}", None
            with suppress(OSError, ValueError):  # that run will fail alone, and say why
                flat = as_it_began(config, folder).flat()
                stored = RunFolder(folder, {"config": flat, "data": described})
                finished = answers(stored, len(stream), not run.get("no_probe"))
            arguments = ["run", f"--benchmark={benchmark}", f"--method={typed}", f"--seed={seed}"]
            arguments += [f"--out={folder}", *flags, *(f"--set={s}" for s in words)]
            title = f"{config.method.name}{suffix} seed {seed}"
            jobs.append(Job(title, folder, arguments, bool(finished)))
    return jobs
