"""Executing requests: one alone, or several that take turns in a fleet.

Everything that can be refused is refused before anything is written. Ctrl-C and SIGTERM take
effect between two batches, after a checkpoint.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.assembly import describe_network, describe_weights
from ocar_repro._build.config import Config
from ocar_repro._build.digests import network_digest
from ocar_repro._gpu.fleet import DeviceFailure, Steps, require_working, round_robin
from ocar_repro._gpu.precision import cuda_settings
from ocar_repro._gpu.streams import on_stream, own_stream
from ocar_repro._methods.step_log import StepLog
from ocar_repro._run.code_versions import earlier_digests, warn_if_unknown, warn_of_earlier_digest
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder, as_it_began, stored_buffer_size
from ocar_repro._run.request import Request, is_path, load_data
from ocar_repro._run.result import summarise
from ocar_repro._run.resuming import resume
from ocar_repro._run.sizes import on_device
from ocar_repro._run.tensorboard import logging_to
from ocar_repro._run.training import train
from ocar_repro._signals import deferred_signals, interruptible

# The data sets that a fleet shares, each on its device and with its description.
_Loaded = dict[str, tuple[Dataset, dict[str, Any]]]


@dataclass
class _OpenRun:
    "A run that is ready to train, unless its folder holds the `stored_result` that was asked for."

    experiment: Experiment
    identity: dict[str, Any]
    folder: RunFolder | None = None
    stored_result: dict[str, Any] | None = None

    def finish(self, probe: bool, fleet: int) -> dict[str, Any]:
        identity = self.folder.recorded() if self.folder else self.identity
        with interruptible():
            result = summarise(self.experiment, identity, probe, fleet)
        if self.folder:
            self.folder.save_result(result, self.experiment.curve())
        return result


def _config_to_use(request: Request) -> Config:
    if request.out is None:
        return request.config
    config = as_it_began(request.config, request.out.expanduser())
    for key, value in config.hyperparameters.items():
        if value != request.config.hyperparameters[key]:
            tqdm.write(f"This run keeps {key}={value}, the default when it began.", sys.stderr)
    return config


def _build(request: Request, loaded: _Loaded) -> _OpenRun:
    config = _config_to_use(request)
    source = str(request.data) if is_path(request.data) else id(request.data)
    key = repr((config.benchmark, config.options, source, request.device))
    with interruptible():  # a download, or frozen features, can take long
        if key not in loaded:
            dataset = load_data(config, request.data, request.test_data, request.validation_data)
            loaded[key] = on_device(dataset, request.device), dataset.describe()
        dataset, description = loaded[key]
        experiment = Experiment(
            config,
            dataset,
            request.device,
            request.stop,
            request.network,
            graphs=request.graphs and not request.log_steps,
            step_log=StepLog() if request.log_steps else None,
            buffer_size=stored_buffer_size(config, request.out.expanduser())
            if request.out
            else None,
        )
    if request.on_evaluation:
        experiment.listeners.append(request.on_evaluation)
    identity: dict[str, Any] = {
        "config": experiment.config.flat(),
        "data": description,
        "given": sorted(config.given),
    }
    model = experiment.trainer.model
    if request.network is not None:
        identity["config"]["network"] = describe_network(model)
        identity["network_code"] = network_digest(model)
    if "network" in identity["config"]:
        identity["first_weights"] = describe_weights(model.state_dict())
    return _OpenRun(experiment, identity)


@contextmanager
def _opened(request: Request, loaded: _Loaded) -> Iterator[_OpenRun]:
    "Build the experiment, restore its checkpoint, and hold its folder until the block ends."
    run = _build(request, loaded)
    with ExitStack() as held:
        if request.out is not None:
            earlier = earlier_digests(request.config)
            run.folder = RunFolder(request.out.expanduser(), run.identity, earlier)
            # First without the lock, whose file would change a folder that we then refuse.
            run.stored_result = resume(run.experiment, run.folder, request.probe)
            if not run.stored_result:
                held.enter_context(run.folder.claimed())
                run.stored_result = resume(run.experiment, run.folder, request.probe)
            warn_if_unknown(run.identity)
            if run.folder.is_unverified:
                warn_of_earlier_digest(run.folder.path)
            progress = run.experiment.progress
            has_begun = progress.batches or run.stored_result
            if request.log_steps and has_begun and not run.folder.steps_path.exists():
                warnings.warn(
                    f"{run.folder.path} began without a step log: its earlier steps have no rows",
                    stacklevel=2,
                )
            if request.tensorboard and not run.stored_result:
                logs = logging_to(run.folder.path / "tensorboard", progress.batches)
                run.experiment.listeners.append(held.enter_context(logs))
        yield run


def _save_and_stop(steps: Steps) -> None:
    with suppress(FloatingPointError):  # a run that diverged keeps its last checkpoint
        steps.close()


def run_alone(request: Request) -> dict[str, Any]:
    "Execute one run, and return its result. A signal saves it, and then raises."
    result: dict[str, Any] = {}
    with deferred_signals() as signals, ExitStack() as stack:
        if request.device.type == "cuda":
            stack.enter_context(cuda_settings())
            stream = stack.enter_context(own_stream(request.device))
            stack.enter_context(on_stream(stream))
        try:
            run = stack.enter_context(_opened(request, {}))
            if run.stored_result:
                return run.stored_result
            steps = train(run.experiment, run.folder, not request.quiet)
            stack.callback(_save_and_stop, steps)
            for _ in steps:
                if signals:
                    break
            else:
                result = run.finish(request.probe, fleet=1)
        except DeviceFailure:
            raise
        except Exception:
            require_working(request.device)
            if not signals:  # otherwise the signal is what gets reported, or requeues the job
                raise
    return result


def _steps(request: Request, loaded: _Loaded, fleet: int) -> Steps:
    with _opened(request, loaded) as run:
        if run.stored_result:
            return run.stored_result
        yield from train(run.experiment, run.folder, not request.quiet)
        return run.finish(request.probe, fleet)


def run_together(
    requests: Sequence[Request], stops: Callable[[], object] = bool
) -> Iterator[tuple[int, Any]]:
    "Run a fleet. Yields each run's index as it ends, with its result or its exception."
    loaded: _Loaded = {}
    runs = [(request.device, _steps(request, loaded, len(requests))) for request in requests]
    with deferred_signals() as signals:
        yield from round_robin(runs, lambda: signals or stops())
