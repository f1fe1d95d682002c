"""Resuming: whether a folder answers a request, can be continued, or must be left alone.

A resumed run equals an unbroken one, bit for bit, on one CPU with the same number of threads.
Another processor, thread count or device may continue it, but rounds differently.
"""

from typing import Any

from ocar_repro._build.assembly import describe_weights
from ocar_repro._methods.unsaved import unsaved_message
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder


def answers(folder: RunFolder, tasks: int, probe: bool) -> dict[str, Any] | None:
    "The stored result, if it is the one asked for."
    result = folder.result()
    if not result or result["tasks"] != tasks:
        return None
    has_network = result.get("evaluator", "unknown") is not None
    if probe and has_network and result["probed_acc"] is None:
        return None
    return result if folder.has_whole_curve(tasks) else None


def _require_same_start(
    folder: RunFolder, result: dict[str, Any] | None, checkpoint: dict[str, Any] | None
) -> None:
    "A user's network must have the run's first weights, or be the one that it trained in place."
    stored = checkpoint or result or {}
    ours = folder.identity.get("first_weights")
    theirs = stored.get("first_weights", ours)
    if theirs == ours:
        return
    if not checkpoint or describe_weights(checkpoint["learner"].get("model", {})) != ours:
        raise FileExistsError(
            f"{folder.path} holds a run from other first weights. Choose another --out, or to "
            "resume, seed the network or pass a function that builds it"
        )
    folder.identity["first_weights"] = theirs


def resume(experiment: Experiment, folder: RunFolder, probe: bool) -> dict[str, Any] | None:
    "The stored result if it answers the request. Otherwise restore the checkpoint, if any."
    result = folder.result()
    checkpoint = folder.checkpoint()
    tasks = len(experiment.tasks)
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
