"""Tuning."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import optuna
import torch
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._benchmarks.metrics import average_anytime_accuracy
from ocar_repro._build.config import TASK_KNOWLEDGE, Config, known_settings
from ocar_repro._build.device import devices_like
from ocar_repro._build.settings import checked, choose, pairs
from ocar_repro._gpu.fleet import Steps, round_robin
from ocar_repro._limits import Rate, Share
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder
from ocar_repro._run.runner import train
from ocar_repro._run.sizes import on_device
from ocar_repro._run.stream import settle
from ocar_repro._signals import deferred_signals

Space = dict[str, Any]
_STUDY_FORMAT = 1


def search_space(config: Config, ranges: Sequence[str] | None = None) -> Space:
    "The `key=low:high` of `ranges` if there are any, and otherwise a range around each default."
    known, space = known_settings(config.benchmark, config.method), Space()
    for key, text in pairs(ranges):
        key = choose(f"hyperparameter of {config.method.name}", key, config.hyperparameters)
        ends = [checked(key, end, known[key].annotation) for end in text.split(":")]
        if len(ends) != 2 or isinstance(ends[0], str) or not ends[0] < ends[1]:
            raise ValueError(f"a range is written {key}=low:high, not {text!r}")
        whole = all(isinstance(end, int) for end in ends)
        kind = IntDistribution if whole else FloatDistribution
        space[key] = kind(ends[0], ends[1], log=0 < 10 * ends[0] <= ends[1])
    for key, value in {} if ranges else config.hyperparameters.items():
        if type(value) is not float or value <= 0 or key in config.given | TASK_KNOWLEDGE:
            continue
        factor, annotation = 100 if key == "lr" else 10, known[key].annotation
        high = min(value * factor, 1 if annotation == Rate else math.inf)
        around = FloatDistribution(value / factor, high, log=True)
        space[key] = FloatDistribution(0, 1) if annotation == Share else around
    if not space:
        raise ValueError(f"{config.method.name} has nothing to search: add --search key=low:high")
    return space


def _trial(experiment: Experiment, metric: str, folder: RunFolder | None = None) -> Steps:
    if metric == "aaa" and not experiment.has_anytime_accuracy:
        raise ValueError(f"{experiment.config.method.name} has no AAA: use --metric acc")
    if folder:
        folder.path.mkdir(exist_ok=True)
        with suppress(ValueError, FileExistsError):  # then the trial starts again
            if checkpoint := folder.checkpoint():
                experiment.restore(checkpoint)
    try:
        yield from train(experiment, folder, shows_progress=False)
    except FloatingPointError:
        return 0.0
    curve = experiment.curve()
    final = float(curve["accuracy"].tail(len(experiment.tasks)).mean())
    return average_anytime_accuracy(curve) if metric == "aaa" else final


def _scores(trials: Sequence[tuple[torch.device, Steps]]) -> list[float]:
    with deferred_signals() as signals:
        outcomes = dict(round_robin(trials, lambda: signals))
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            raise outcome
    return [outcomes[index] for index in range(len(trials))]


def validation_score(experiment: Experiment, metric: str) -> float:
    "Train to the end, and return the final validation accuracy (`acc`) or `aaa`; 0 on divergence."
    return _scores([(experiment.device, _trial(experiment, metric))])[0]


def _open_study(folder: Path, identity: dict[str, Any], given: list[str]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal = folder / "study.log"
    if journal.exists():  # a full disk leaves half a line
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
    journal.with_name("study.log.lock").unlink(
        missing_ok=True
    )  # a killed search's: we hold `folder`
    lock = JournalFileOpenLock(str(journal))  # the default is a link, which Windows refuses
    storage = JournalStorage(JournalFileBackend(str(journal), lock))
    study = optuna.create_study(
        storage=storage, study_name="ocar", direction="maximize", load_if_exists=True
    )
    if not study.trials:  # nothing to protect yet
        study.set_user_attr("identity", identity | {"given": given})
    stored = study.user_attrs["identity"]
    if changed := [key for key in identity if stored.get(key, identity[key]) != identity[key]]:
        raise FileExistsError(
            f"{folder} holds a study with another {changed[0]}. Choose another --out"
        )
    return study


def tune(
    config: Config,
    dataset: Dataset,
    device: torch.device,
    *,
    space: Space,
    tasks: int | None,
    metric: str,
    trials: int,
    out: Path,
    fleet: int = 1,
    graphs: bool = False,
    tell: Callable[[str], object] = print,
) -> tuple[float, dict[str, Any]]:
    "Bring the study in `out` up to `trials` trials. Returns the best score and its values."
    with suppress(OSError, ValueError):  # a new study has no earlier defaults to keep
        stored, _ = found_by(out)
        config = config.continuing(stored, stored.get("given", ()))
    tasks = tasks or min(4, settle(config, dataset, None)[0].protocol.tasks)
    fixed = {k: v for k, v in settle(config, dataset, tasks)[0].flat().items() if k not in space}
    identity = fixed | {"format": _STUDY_FORMAT, "data": dataset.describe(), "metric": metric}
    identity |= {"--stop-after-task": tasks, "search space": repr(space)}
    devices = devices_like(device) if fleet > 1 else [device]
    datasets, at_once = {d: on_device(dataset, d) for d in devices}, fleet * len(devices)

    def steps(number: int, values: dict[str, Any], place: torch.device) -> Steps:
        trial = replace(config, hyperparameters=config.hyperparameters | values)
        trial = replace(trial, given=config.given | values.keys())
        experiment = Experiment(trial, datasets[place], place, tasks, tested=False, graphs=graphs)
        own = {"config": experiment.config.flat(), "data": identity["data"]}
        return (yield from _trial(experiment, metric, RunFolder(out / f"trial{number + 1}", own)))

    with RunFolder(out, {}).claimed():
        study = _open_study(out, identity, sorted(config.given))
        while len(done := study.get_trials(states=[TrialState.COMPLETE])) < trials:
            # A trial depends on its number and the earlier rounds, however the search was stopped.
            earlier = done[: len(done) // at_once * at_once]
            numbers = range(len(done), min(trials, len(earlier) + at_once))
            proposed = {n: _propose(config, space, earlier, n) for n in numbers}
            places = zip(proposed.items(), cycle(devices), strict=False)
            scores = _scores([(place, steps(*trial, place)) for trial, place in places])
            for (number, values), score in zip(proposed.items(), scores, strict=True):
                trial = optuna.create_trial(params=values, distributions=space, value=score)
                study.add_trial(trial)
                shutil.rmtree(out / f"trial{number + 1}", ignore_errors=True)
                tell(f"trial {number + 1}: {score:.1f} with {as_words(values)}")
    if study.best_value == 0:
        raise FloatingPointError("every trial diverged: try --search lr=low:high with lower rates")
    return study.best_value, study.best_params


def found_by(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    "What the study in `folder` kept fixed, and its best values."
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if not (journal := folder.expanduser() / "study.log").is_file():
        raise FileNotFoundError(f"{folder} holds no study.log: give the --out of ocar tune")
    try:
        storage = JournalStorage(JournalFileBackend(str(journal)))
        study = optuna.load_study(study_name="ocar", storage=storage)
        if study.best_value > 0:
            return study.user_attrs["identity"], study.best_params
    except (KeyError, ValueError):
        pass
    raise ValueError(f"{journal} holds no finished trial that learnt: run ocar tune further")


def _propose(
    config: Config, space: Space, earlier: list[FrozenTrial], number: int
) -> dict[str, Any]:
    "Values for a trial, drawn in a copy so that only finished trials reach the disk."
    sampler = optuna.samplers.TPESampler(seed=(config.seed + number) % 2**32)
    scratch = optuna.create_study(direction="maximize", sampler=sampler)
    scratch.add_trials(earlier)
    values, defaults = scratch.ask(space).params, {} if number else config.hyperparameters
    for key, limits in space.items():
        if isinstance(values[key], float):  # short enough to type
            values[key] = min(max(float(f"{values[key]:.3g}"), limits.low), limits.high)
        if limits.low <= (defaults.get(key) or math.nan) <= limits.high:
            values[key] = defaults[key]
    return values


def as_words(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
