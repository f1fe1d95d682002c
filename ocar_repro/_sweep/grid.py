"""The grid of a sweep: methods, settings and seeds as a list of `ocar run` commands.

A sweep keeps no state of its own. Each run has the folder `<method>/seed<N>` and knows how to
resume, so running a sweep again is running the same commands again. Everything is checked first,
and the data is loaded once. So a mistake costs seconds and not a place in a queue, and a download
happens where there is a network.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.config import TASK_KNOWLEDGE, configure, known_settings
from ocar_repro._build.extras import OF_THE_OPTIMISER
from ocar_repro._build.named_network import find_network
from ocar_repro._build.own_method import Method, find_method
from ocar_repro._build.presets import BENCHMARKS
from ocar_repro._build.settings import Settings, choose, keywords, pairs
from ocar_repro._errors import UsageError
from ocar_repro._run.code_versions import earlier_digests, warn_of_earlier_digest
from ocar_repro._run.records import RunFolder, as_it_began
from ocar_repro._run.request import load_data
from ocar_repro._run.resuming import answers
from ocar_repro._run.stream import settle
from ocar_repro._run.tensorboard import require_tensorboard

MOST_SEEDS = 10_000
_MOST_VARIANTS = 1000

Given = str | Callable[..., Any]  # a method, as a user names or passes it
Methods = dict[str, Method]  # by the name that `--method` takes


@dataclass(frozen=True)
class Job:
    "One run of a sweep: the arguments of `ocar` that make it, and the result that they ask for."

    name: str
    arguments: list[str]
    run_folder: RunFolder
    tasks: int
    linear_probe: bool

    @property
    def folder(self) -> Path:
        "The run's `--out`."
        return self.run_folder.path

    @property
    def is_finished(self) -> bool:
        "Whether the run's folder now holds that result."
        try:
            return bool(answers(self.run_folder, self.tasks, self.linear_probe))
        except (OSError, UsageError):  # that run will fail alone, and say why
            return False

    def file_in(self, logs: Path, suffix: str) -> Path:
        "The path of this job's file with `suffix` in the folder `logs`."
        return logs / f"{self.folder.parent.name}-{self.folder.name}.{suffix}"


def in_fleets(jobs: Sequence[Job], size: int, slots: int = 1) -> list[list[Job]]:
    "Groups of at most `size` jobs that share a process, and enough groups to fill `slots`."
    count = max(min(slots, len(jobs)), math.ceil(len(jobs) / size))
    return [list(jobs[len(jobs) * n // count : len(jobs) * (n + 1) // count]) for n in range(count)]


def command_of(fleet: Sequence[Job]) -> list[str]:
    "The arguments of `ocar` that run these jobs in one process."
    if len(fleet) == 1:
        return fleet[0].arguments
    return ["_fleet", *(json.dumps(job.arguments) for job in fleet)]


def parse_seeds(text: str) -> list[int]:
    "The seeds in a list such as `0-4,100`, each once."
    malformed = f"bad seeds {text!r}: write them as in 0-4 or 0,1,7"
    seeds: list[int] = []
    for item in re.split(r"[,\s]+", text.strip(", ")):
        ends = re.fullmatch(r"(\d{1,38})(?:-(\d{1,38}))?", item)
        if not ends:
            raise UsageError(malformed)
        first = int(ends[1])
        last = int(ends[2] or first)
        if last < first:
            raise UsageError(malformed)
        if len(seeds) + last - first >= MOST_SEEDS:
            raise UsageError(f"bad seeds {text!r}: a sweep takes at most {MOST_SEEDS:,}")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def _folder_name(method: Method) -> str:
    return re.sub(r"[^\w.-]", ".", method.name)


def _warn_if_unstable(name: str, digest: str | None, again: str | None) -> None:
    if digest != again:
        warnings.warn(
            f"{name} is another version each time it is loaded ({digest}, then {again}), so its "
            "runs cannot be resumed or averaged. Make what is random, or cannot be pickled, within "
            "its function",
            stacklevel=2,
        )


def _find_methods(given: Sequence[Given]) -> dict[Given, Method]:
    distinct = dict.fromkeys(
        one if callable(one) or ":" in str(one) else find_method(one).name for one in given
    )
    methods = {one: find_method(one) for one in distinct}
    if len({_folder_name(method).lower() for method in methods.values()}) < len(methods):
        raise UsageError("two of these methods have the same name: rename a file or a function")
    for one, method in methods.items():
        _warn_if_unstable(method.name, method.code, find_method(one).code)
    return methods


def _settings_by_method(
    benchmark: str, methods: Methods, settings: Settings
) -> dict[str, list[str]]:
    "`key=value` goes to each method that has the key. `method:key=value` goes to one, and wins."
    known = {name: known_settings(benchmark, method) for name, method in methods.items()}
    given: dict[str, list[tuple[str, str, str]]] = {name: [] for name in methods}
    for text, value in pairs(settings):
        prefix, _, key = text.rpartition(":")
        names = [choose("method in this sweep", prefix, methods)] if prefix else list(methods)
        # At least one of them must have the key.
        choose("setting", key, {setting: None for name in names for setting in known[name]})
        for name in names:
            with suppress(UsageError):
                given[name].append((prefix, choose("setting", key, known[name]), value))

    def resolved(entries: list[tuple[str, str, str]]) -> list[str]:
        specific = {key for prefix, key, _ in entries if prefix}
        return [f"{key}={value}" for prefix, key, value in entries if prefix or key not in specific]

    return {name: resolved(entries) for name, entries in given.items()}


class _Combination(NamedTuple):
    "A method with one combination of the varied values, which `suffix` spells in folder names."

    method: str
    suffix: str
    settings: list[str]


def _axes(varied: Settings) -> list[list[str]]:
    "For each `key=a,b` of `--vary`, the settings `key=a` and `key=b`."
    axes = []
    for key, text in pairs(varied):
        listed = (
            text
            if isinstance(text, Iterable) and not isinstance(text, str)
            else str(text).split(",")
        )
        texts = (str(value).strip() for value in islice(listed, _MOST_VARIANTS + 1))
        values = dict.fromkeys(filter(None, texts))
        if not values:
            raise UsageError(f"--vary {key} lists no values: write them as in {key}=1,2")
        axes.append([f"{key}={value}" for value in values])
    if math.prod(map(len, axes)) > _MOST_VARIANTS:
        raise UsageError(f"--vary gives over {_MOST_VARIANTS:,} combinations")
    return axes


def _combinations(
    benchmark: str, methods: Methods, fixed: Settings, varied: Settings
) -> list[_Combination]:
    fixed_by_method = _settings_by_method(benchmark, methods, fixed)
    variants: list[_Combination] = []
    for combination in product(*_axes(varied)):
        for name, settings in _settings_by_method(benchmark, methods, combination).items():
            suffix = "".join("-" + re.sub(r"[^\w.=-]", "_", setting) for setting in settings)
            variant = _Combination(name, suffix, fixed_by_method[name] + settings)
            if variant not in variants:  # a method without these settings runs once
                variants.append(variant)
    if len({(variant.method, variant.suffix.lower()) for variant in variants}) < len(variants):
        raise UsageError("two values of --vary would share a folder: sweep them apart")
    return variants


def _tuned(benchmark: str, methods: Methods, studies: Sequence[Path]) -> dict[str, dict[str, Any]]:
    "For each method that has a study, the hyperparameters and the optimiser of its best trial."
    from ocar_repro._sweep.tuning import read_study

    names = {method.name: name for name, method in methods.items()}
    tuned = {}
    for folder in studies:
        fixed, best = read_study(folder)
        if fixed["benchmark"] != benchmark:
            raise UsageError(f"{folder} was tuned on {fixed['benchmark']}, not on {benchmark}")
        name = names.get(fixed["method"])
        if name is None:
            raise UsageError(f"{folder} tuned {fixed['method']}, which --methods does not name")
        if name in tuned:
            raise UsageError(f"two studies tuned {fixed['method']}: give one")
        hyperparameters = keywords(methods[name].build, after=1).keys() - TASK_KNOWLEDGE
        taken = hyperparameters | OF_THE_OPTIMISER
        tuned[name] = {k: v for k, v in fixed.items() if k in taken and v is not None} | best
    return tuned


def _with_tuned(settings: list[str], tuned: Mapping[str, Any]) -> list[str]:
    "The `settings`, and the tuned value of each that the user did not give."
    given = {setting.partition("=")[0] for setting in settings}
    return settings + [f"{key}={value}" for key, value in tuned.items() if key not in given]


class Variant(NamedTuple):
    "What a sweep runs on each seed. Its `folder` ends in the `suffix` of its varied values."

    method: Given
    folder: str
    suffix: str
    settings: list[str]


def variants_of(
    benchmark: str, given: Sequence[Given], fixed: Settings, varied: Settings, tuned: Sequence[Path]
) -> list[Variant]:
    "Each method with each combination of the `varied` values, and its `fixed` and `tuned` ones."
    found = _find_methods(given)
    by_name = {method.name if callable(one) else one: one for one, method in found.items()}
    methods = {name: found[one] for name, one in by_name.items()}
    plain = _combinations(benchmark, methods, fixed, varied)
    best = _tuned(benchmark, methods, tuned)
    return [
        Variant(
            by_name[name],
            _folder_name(methods[name]) + suffix,
            suffix,
            _with_tuned(settings, best.get(name, {})),
        )
        for name, suffix, settings in plain
    ]


def _flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for option, value in options.items():
        flag = "--" + option.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value not in (None, False):
            flags.append(f"{flag}={value}")
    return flags


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    "The jobs that are still to run."
    waiting = [job for job in jobs if not job.is_finished]
    if earlier := [job for job in jobs if job.run_folder.is_unverified]:
        warn_of_earlier_digest(earlier[0].folder)
    return waiting


def plan(
    *,
    benchmark: str,
    methods: Sequence[str],
    seeds: Sequence[int],
    out: Path,
    vary: Settings = None,
    tuned: Sequence[Path] | None = None,
    **options: Any,
) -> list[Job]:
    "The jobs of a sweep, a seed at a time. `options` are further options of `ocar run`."
    benchmark = choose("benchmark", benchmark, BENCHMARKS)
    variants = variants_of(benchmark, methods, options.pop("set", None), vary, tuned or ())
    network = find_network(options["network"]) if options.get("network") else None
    if network:
        network.build(2)  # any weights are downloaded here, once
        _warn_if_unstable(options["network"], network.name, find_network(options["network"]).name)
    if options.get("tensorboard"):
        require_tensorboard(out)
    root = out.expanduser().resolve()
    schedule = options.get("eval", "sparse")
    datasets: dict[str, tuple[Dataset, dict[str, Any]]] = {}  # each with its description
    jobs = []
    for seed, (method, name, suffix, settings) in product(seeds, variants):
        config = configure(benchmark, method, seed, schedule, settings, network)
        key = repr(config.options)
        if key not in datasets:
            dataset = load_data(config, options.get("data"))
            datasets[key] = dataset, dataset.describe()
        dataset, description = datasets[key]
        config, tasks = settle(config, dataset, options.get("stop_after_task"))
        folder = root / name / f"seed{seed}"
        identity = {"config": as_it_began(config, folder).flat(), "data": description}
        arguments = ["run", f"--benchmark={benchmark}", f"--method={method}", f"--seed={seed}"]
        arguments += [f"--out={folder}", *_flags(options)]
        arguments += [f"--set={setting}" for setting in settings]
        job = Job(
            name=f"{config.method.name}{suffix} seed {seed}",
            arguments=arguments,
            run_folder=RunFolder(folder, identity, earlier_digests(config)),
            tasks=len(tasks),
            linear_probe=not options.get("no_probe"),
        )
        jobs.append(job)
    return jobs
