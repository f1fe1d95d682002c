"""The contents of `result.json`, from a finished experiment. The record format guide lists them."""

import time
from statistics import fmean
from typing import Any

import torch

from ocar_repro._benchmarks.experiment import class_accuracy
from ocar_repro._benchmarks.metrics import average_anytime_accuracy, transfer, worst_case_accuracy
from ocar_repro._build.formats import RESULT_FORMAT
from ocar_repro._nn.inference import backend
from ocar_repro._run import machine
from ocar_repro._run.budget import footprint
from ocar_repro._run.experiment import Experiment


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


def summarise(
    experiment: Experiment, identity: dict[str, Any], probe: bool, fleet: int
) -> dict[str, Any]:
    "The record of a run, which was one of `fleet` in its process. With `probe`, fit the probe."
    config = experiment.config
    done = experiment.progress
    curve = experiment.curve()
    has_network = experiment.learner.has_network
    probe = probe and has_network
    started = time.perf_counter()
    probed = experiment.probed_accuracy() if probe else None
    setup = experiment.setup
    names = experiment.dataset.classes
    labels = experiment.labels[torch.cat(experiment.learnt)]
    anytime = experiment.has_anytime_accuracy
    return {
        "format": RESULT_FORMAT,
        "benchmark": config.benchmark,
        "method": config.method.name,
        "seed": config.seed,
        "tasks": len(experiment.tasks),
        "eval": config.eval,
        "acc": fmean(done.test_accuracy[-1]),
        "aaa": average_anytime_accuracy(curve) if anytime else None,
        "wc_acc": worst_case_accuracy(curve) if anytime else None,
        "wc_acc_is_upper_bound": config.eval != "every",
        "probed_acc": probed,
        "online_acc": experiment.online_accuracy(),
        "a_last": experiment.pooled_accuracy() if config.extras.blurry else None,
        "a_auc": fmean(done.pooled_accuracy) if done.pooled_accuracy else None,
        **transfer(done.test_accuracy),
        "train_seconds": sum(done.task_train_seconds),
        "train_cpu_seconds": done.train_cpu_seconds,
        "train_flops": done.train_flops,
        "eval_seconds": done.eval_seconds,
        "probe_seconds": time.perf_counter() - started if probe else None,
        "peak_memory_mb": machine.peak_memory_mb(),
        "kept_mb": footprint(experiment.trainer) / 1e6,
        **identity,
        "versions": machine.versions(),
        "hardware": machine.hardware(experiment.device),
        "engine": _engine(experiment, fleet),
        "evaluator": backend(setup.model.features, setup.memory.images) if has_network else None,
        "columns_left_out": list(experiment.dataset.left_out),
        "layers_without_curvature": experiment.trainer.layers_without_curvature(),
        "head_classes": [names[label] for label in dict.fromkeys(labels.tolist())],
        "task_classes": [[names[label] for label in task.classes] for task in experiment.tasks],
        "task_train_seconds": done.task_train_seconds,
        "test_accuracy": done.test_accuracy,
        "class_accuracy": class_accuracy(experiment),
    }
