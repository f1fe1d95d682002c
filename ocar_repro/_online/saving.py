"""The state of an `OnlineLearner`, and the file that holds it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ocar_repro._build.formats import LEARNER_FORMAT
from ocar_repro._build.trainer import Trainer
from ocar_repro._data.schema import Schema
from ocar_repro._files import save_tensors
from ocar_repro._methods.drift import DriftEnsemble
from ocar_repro._online.batching import SampleQueue
from ocar_repro._online.labels import Labels


@dataclass
class StreamState:
    "What a learner knows of its stream, beside what its `Trainer` holds."

    schema: Schema
    labels: Labels = field(default_factory=lambda: Labels({}))
    likelihood: str | None = None  # until the user or the first targets tell
    batches: int = 0
    queue: SampleQueue = field(default_factory=SampleQueue)
    drift: DriftEnsemble | None = None


def save_learner(trainer: Trainer, state: StreamState, path: str | os.PathLike[str]) -> None:
    "Write a learner's file. Its keys are part of the format, so they do not follow our names."
    contents = {
        "format": LEARNER_FORMAT,
        "config": trainer.config.flat(),
        "blueprint": trainer.model_spec() | state.schema.state_dict(),
        "learner": trainer.learner_state(),
        "labels": state.labels.by_index,
        "sightings": None if state.labels.are_classes else {},
        "batches": state.batches,
        "quiet": state.queue.steps_since_new_class,
        "likelihood": state.likelihood,
        "waiting": state.queue.waiting,
        "present": state.drift.state_dict() if state.drift else None,
    }
    save_tensors(contents, writable(path))


def saved_state(saved: dict[str, Any], schema: Schema, device: torch.device) -> StreamState:
    "The state in the contents of a file. `schema` is the one that a new learner would start with."
    queue = SampleQueue(steps_since_new_class=saved.get("quiet", 0))
    if saved["waiting"]:
        inputs, targets = saved["waiting"]
        queue.waiting = inputs.to(device), targets
    drift = None
    if saved.get("present"):
        drift = DriftEnsemble()
        drift.load_state_dict(saved["present"])
    return StreamState(
        schema=schema.with_state(saved["blueprint"]),
        labels=Labels(saved["labels"], are_classes=saved.get("sightings") is None),
        likelihood=saved["likelihood"],
        batches=saved["batches"],
        queue=queue,
        drift=drift,
    )


def writable(path: str | os.PathLike[str]) -> Path:
    "`path` as a file whose folder exists."
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder: name a file")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
