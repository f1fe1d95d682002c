"""Running and resuming."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._benchmarks.metrics import average_anytime_accuracy, transfer, worst_case_accuracy
from ocar_repro._build.assembly import describe_network, describe_weights
from ocar_repro._build.config import Config, Network, configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.formats import RESULT_FORMAT
from ocar_repro._build.settings import Settings, checked
from ocar_repro._gpu.fleet import Steps, round_robin
from ocar_repro._limits import Tasks, Workers
from ocar_repro._methods.unsaved import changed_since, unsaved_message
from ocar_repro._nn.inference import backend
from ocar_repro._run import machine
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder, as_it_began
from ocar_repro._run.sizes import kept_bytes, on_device
from ocar_repro._run.stream import benchmark_of
from ocar_repro._run.tensorboard import logging_to, require_tensorboard
from ocar_repro._signals import deferred_signals, interruptible

_CHECKPOINT_SECONDS = 60


def train(experiment: Experiment, folder: RunFolder | None, shows_progress: bool) -> Steps:
    "Advance to the end, a batch at a time. Closing the generator saves."
    is_watched, learner = folder and experiment.config.method.code, experiment.learner
    first, unsaved = learner.unsaved_state() if is_watched else {}, list[str]()

    def save() -> float:
        state = experiment.state()
        if is_watched and not unsaved and (changed := changed_since(first, learner)):
            unsaved.extend(changed)
            warnings.warn(unsaved_message(unsaved), stacklevel=2)
        if folder:
            names = {"classes": experiment.dataset.classes, "columns": experiment.dataset.columns}
            model_spec = experiment.trainer.model_spec() | names
            folder.save_checkpoint(*state, model_spec=model_spec, unsaved=unsaved)
        return time.monotonic()

    done, name = experiment.progress, experiment.config.method.name
    options: dict[str, Any] = {"unit": "batch", "disable": not shows_progress}
    with tqdm(desc=name, total=experiment.starts[-1], initial=done.batches, **options) as bar:
        try:
            saved = save()
            while not experiment.is_finished:
                experiment.advance()
                if (scores := done.test_accuracy) and scores[-1]:
                    status = f"Acc {fmean(scores[-1]):.1f} after task {len(scores)}"
                    bar.set_postfix_str(status, refresh=False)
                bar.update(done.batches - bar.n)
                if time.monotonic() - saved > _CHECKPOINT_SECONDS:
                    saved = save()
                yield
            save()
        except GeneratorExit:
            save()
            raise
        finally:
            experiment.setup.engine.forget()  # now, and not whenever the collector comes by


def _engine(experiment: Experiment, fleet: int) -> dict[str, Any]:
    done = experiment.progress
    return {
        "graphs": done.replayed_batches > 0,
        "replayed_batches": done.replayed_batches,
        "fleet": fleet,
        "training_precision": "tf32" if experiment.device.type == "cuda" else "float32",
        "evaluation_precision": "float16" if experiment.setup.engine.half else "as in training",
        "deterministic_cudnn": experiment.device.type == "cuda",
        "failed_factorisations": done.failed_factorisations,
    }


def _summarise(
    experiment: Experiment, identity: dict[str, Any], probe: bool, fleet: int
) -> dict[str, Any]:
    config, done, curve = experiment.config, experiment.progress, experiment.curve()
    started = time.perf_counter()
    probed = experiment.probed_accuracy() if probe else None
    setup, names, seen = experiment.setup, experiment.dataset.classes, experiment.tasks
    labels = experiment.train[1][torch.cat(experiment.batches)]
    anytime = experiment.has_anytime_accuracy
    return {
        "format": RESULT_FORMAT,
        "benchmark": config.benchmark,
        "method": config.method.name,
        "seed": config.seed,
        "tasks": len(seen),
        "eval": config.eval,
        "acc": fmean(done.test_accuracy[-1]),
        "aaa": average_anytime_accuracy(curve) if anytime else None,
        "wc_acc": worst_case_accuracy(curve) if anytime else None,
        "wc_acc_is_upper_bound": config.eval != "every",
        "probed_acc": probed,
        "a_last": experiment.pooled_accuracy() if config.extras.blurry else None,
        "a_auc": fmean(done.pooled_accuracy) if done.pooled_accuracy else None,
        **transfer(done.test_accuracy),
        "train_seconds": sum(done.task_train_seconds),
        "train_cpu_seconds": done.train_cpu_seconds,
        "eval_seconds": done.eval_seconds,
        "probe_seconds": time.perf_counter() - started if probe else None,
        "peak_memory_mb": machine.peak_memory_mb(),
        "kept_mb": kept_bytes(experiment.learner, experiment.trainer.encoder) / 1e6,
        **identity,
        "versions": machine.versions(),
        "hardware": machine.hardware(experiment.device),
        "engine": _engine(experiment, fleet),
        "evaluator": backend(setup.model.features, setup.memory.images),
        "columns_left_out": list(experiment.dataset.left_out),
        "layers_without_curvature": experiment.trainer.layers_without_curvature(),
        "head_classes": [names[label] for label in dict.fromkeys(labels.tolist())],
        "task_classes": [[names[label] for label in task.classes] for task in seen],
        "task_train_seconds": done.task_train_seconds,
        "test_accuracy": done.test_accuracy,
        "class_accuracy": experiment.class_accuracy(),
    }


def answers(folder: RunFolder, tasks: int, probe: bool) -> dict[str, Any] | None:
    "The stored result, if it is the one asked for."
    result = folder.result()
    if result and result["tasks"] == tasks and not (probe and result["probed_acc"] is None):
        return result if folder.has_whole_curve(tasks) else None
    return None


def _require_same_start(
    folder: RunFolder, result: dict[str, Any] | None, checkpoint: dict[str, Any] | None
) -> None:
    "A user's network must have the run's first weights, or be the one that it trained in place."
    ours, stored = folder.identity.get("first_weights"), checkpoint or result or {}
    if (theirs := stored.get("first_weights", ours)) == ours:
        return
    if not checkpoint or describe_weights(checkpoint["learner"].get("model", {})) != ours:
        raise FileExistsError(
            f"{folder.path} holds a run from other first weights. Choose another --out, or to "
            "resume, seed the network or pass a function that builds it"
        )
    folder.identity["first_weights"] = theirs


def _resume(experiment: Experiment, folder: RunFolder, probe: bool) -> dict[str, Any] | None:
    "The stored result if it answers the request. Otherwise restore the checkpoint, if any."
    result, checkpoint, tasks = folder.result(), folder.checkpoint(), len(experiment.tasks)
    _require_same_start(folder, result, checkpoint)
    if checkpoint:
        experiment.restore(checkpoint)
        ours = folder.identity["config"]  # which must not claim a setting that was added since
        for key in experiment.config.hyperparameters.keys() - checkpoint["config"].keys():
            ours.pop(key, None)
    if answers(folder, tasks, probe):
        return result
    if checkpoint and checkpoint.get("unsaved"):
        raise FileExistsError(f"{unsaved_message(checkpoint['unsaved'])}, and choose another --out")
    if experiment.progress.batches > experiment.starts[-1] or (result and result["tasks"] > tasks):
        raise FileExistsError(f"{folder.path} is already past task {tasks}. Choose another --out")
    if result and not checkpoint and not folder.has_whole_curve(result["tasks"]):
        raise FileExistsError(
            f"{folder.curve_path} is missing or cut short, and there is no checkpoint to rebuild "
            "it from. Choose another --out"
        )
    if result and not checkpoint:
        raise FileExistsError(
            f"{folder.path} holds a result but no checkpoint to go on from. Choose another --out"
        )
    return None


def _is_path(data: object) -> bool:
    return data is None or isinstance(data, str | os.PathLike)


def load_data(config: Config, data: Any, test_data: Any = None) -> Dataset:
    load = benchmark_of(config).load
    if config.benchmark == "tensors" and not _is_path(data):
        return load(data, test_data, **config.options_of(load))
    if config.benchmark == "tensors" or not _is_path(data) or test_data is not None:
        raise ValueError(
            "tensors and Datasets, as data and test_data, go with the benchmark 'tensors'. "
            "Every other benchmark takes a path as data"
        )
    return load(None if data is None else Path(data), **config.options_of(load))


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


Loaded = dict[str, tuple[Dataset, dict[str, Any]]]  # on the device, and its description


def _steps(request: Request, loaded: Loaded, fleet: int) -> Steps:
    config, device, network, probe = request.config, request.device, request.network, request.probe
    if request.out is not None:
        config = as_it_began(config, request.out.expanduser())
        for key, value in config.hyperparameters.items():
            if value != request.config.hyperparameters[key]:
                tqdm.write(f"This run keeps {key}={value}, the default when it began.", sys.stderr)
    place = str(request.data) if _is_path(request.data) else id(request.data)
    if (key := repr((config.benchmark, config.options, place, device))) not in loaded:
        with interruptible():
            dataset = load_data(config, request.data, request.test_data)
            loaded[key] = on_device(dataset, device), dataset.describe()
    (dataset, described), folder = loaded[key], None
    with interruptible():  # a download, or frozen features, can take long
        options = request.stop, network
        experiment = Experiment(config, dataset, device, *options, graphs=request.graphs)
    experiment.listeners += [request.on_evaluation] if request.on_evaluation else []
    identity: dict[str, Any] = {"config": experiment.config.flat(), "data": described}
    identity["given"] = sorted(config.given)
    if network is not None:
        identity["config"]["network"] = describe_network(experiment.trainer.model)
    if "network" in identity["config"]:
        identity["first_weights"] = describe_weights(experiment.trainer.model.state_dict())
    with ExitStack() as held:
        if request.out is not None:
            folder = RunFolder(request.out.expanduser(), identity)
            # First without the lock, whose file would change a folder that we then refuse.
            if result := _resume(experiment, folder, probe):
                return result
            held.enter_context(folder.claimed())
            if result := _resume(experiment, folder, probe):
                return result
            if request.tensorboard:
                logs = logging_to(folder.path / "tensorboard", experiment.progress.batches)
                experiment.listeners.append(held.enter_context(logs))
        yield from train(experiment, folder, not request.quiet)
        with interruptible():
            result = _summarise(experiment, identity, probe, fleet)
        if folder:
            folder.save_result(result, experiment.curve())
        return result


def run_together(
    requests: Sequence[Request], stops: Callable[[], object] = bool
) -> Iterator[tuple[int, Any]]:
    "Run a fleet. Yields each run's index as it ends, with its result or its exception."
    loaded: Loaded = {}
    runs = [(request.device, _steps(request, loaded, len(requests))) for request in requests]
    with deferred_signals() as signals:
        yield from round_robin(runs, lambda: signals or stops())


def run(
    *,
    benchmark: str | None = None,
    method: str | Callable[..., Any] = "ocar",
    seed: int = 0,
    data: Any = None,
    test_data: Any = None,
    network: Network | str | None = None,
    out: str | os.PathLike[str] | None = None,
    stop_after_task: int | None = None,
    eval: str = "sparse",
    set: Settings = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    no_probe: bool = False,
    quiet: bool = False,
    graphs: bool = False,
    on_evaluation: Callable[[dict[str, Any]], object] | None = None,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Train `method` on `benchmark`, and return what `result.json` holds.

    Args:
        benchmark: By default "cifar100"; "csv" for a .csv file, and "tensors" for data in memory.
        method: A name from `ocar methods`, "file.py:function", or your own function.
        seed: Fixes the stream, the first weights and every random draw.
        data: A folder or a CSV file; a pair (x, y), or a Dataset, DataLoader or iterator of those;
            or a list of such data, one for each task.
        test_data: Like `data`. Without it, a fifth of each class is held out.
        network: A module that ends in a Linear, which is copied. Or a function from the number
            of classes to such a module, which is trained in place. Or "timm:NAME" or
            "file.py:function", which also set the images' size and normalisation.
        out: Where the run is saved, and resumes from. Without it, no record is written.
        stop_after_task: End early. A larger number later continues the run.
        eval: When to score the validation sets: "every" batch, "sparse", or at the ends of "tasks".
        set: Settings, as a dict or a list of `key=value` strings.
        device: By default CUDA where present, and otherwise the CPU.
        threads: Of the CPU. By default PyTorch's choice.
        no_probe: Skip the linear probe at the end.
        quiet: Show no progress bar.
        graphs: On CUDA, replay each batch as a graph where the method and the network allow it.
        on_evaluation: Called after each evaluation with a dict of its `split` ("validation" or
            "test"), `batch`, `task`, mean `accuracy` and `task_accuracy`, in percent.
        tensorboard: Log each evaluation to the folder `tensorboard` in `out`.
    """
    is_table = _is_path(data) and str(data).lower().endswith((".csv", ".tsv"))
    benchmark = benchmark or ("csv" if is_table else "cifar100" if _is_path(data) else "tensors")
    name, unnamed = (network, None) if isinstance(network, str) else (None, network)
    config = configure(benchmark, method, seed, eval, set, name)
    place = choose_device(device)
    if tensorboard:
        require_tensorboard(out)
    if not (on_evaluation is None or callable(on_evaluation)):
        raise ValueError(f"on_evaluation must be a function, not {on_evaluation!r:.60}")
    stop = None if stop_after_task is None else checked("stop_after_task", stop_after_task, Tasks)
    threads = None if threads is None else checked("threads", threads, Workers)
    folder = None if out is None else Path(out)
    options = stop, not no_probe, quiet, graphs, on_evaluation, tensorboard
    with machine.computing(threads):
        ((_, outcome),) = run_together(
            [Request(config, place, data, test_data, unnamed, folder, *options)]
        )
    if isinstance(outcome, Exception):
        raise outcome
    return dict(outcome)
