"""The memory budget: how large a replay buffer `memory_mb` leaves room for.

A footprint grows as a method makes its factors, copies and classifiers, and some methods keep more
than the sample for each slot of the buffer. So we measure it, on two throw-away learners with
buffers of different sizes. They get the first task's inputs, with labels that go round the classes.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._build.config import Config
from ocar_repro._build.trainer import Trainer
from ocar_repro._errors import UsageError
from ocar_repro._gpu.host import upload
from ocar_repro._methods.buffer import Memory
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.engine import Engine
from ocar_repro._nn.networks import copy_of
from ocar_repro._nn.scaling import WARM_UP
from ocar_repro._run.sizes import kept_bytes

_MORE_BATCHES = 20  # for what is renewed only now and then, such as a kernel classifier


def footprint(trainer: Trainer) -> int:
    "The bytes that the learner keeps, with any frozen network."
    return kept_bytes(trainer.learner, trainer.encoder)


def with_buffer_size(config: Config, setup: Setup, size: int) -> tuple[Config, Setup]:
    "Both, with an empty buffer of `size` samples."
    like = setup.memory.images
    generator = setup.generator("memory")
    shape = tuple(like.shape[1:])
    memory = Memory(size, shape, like.device, generator, like.dtype, setup.memory.balanced)
    protocol = replace(config.protocol, memory_size=size)
    return replace(config, protocol=protocol), replace(setup, memory=memory)


def _footprints(config: Config, setup: Setup, dataset: Dataset, rows: Tensor) -> list[int]:
    "After each batch of the `rows`. A task lasts half of them, so that any teacher is made."
    batches = torch.arange(len(rows)).split(config.protocol.batch_size)
    lengths = {"teacher_every", "first_task_batches"} & config.hyperparameters.keys()
    half = len(batches) // 2
    config = replace(config, hyperparameters=config.hyperparameters | dict.fromkeys(lengths, half))
    model = copy_of(setup.model)
    setup = replace(setup, model=model, passes=1, engine=Engine(), batches_per_task=half)
    trainer = Trainer(config, setup)
    sizes = []
    for number, places in enumerate(batches, 1):
        inputs = trainer.encoded(upload(dataset.train_inputs[rows[places]], setup.device))
        trainer.observe(inputs, places % len(dataset.classes), number)
        if number == len(batches) and not trainer.learner.scored_at_end_only:
            with trainer.seeded("evaluation"), torch.no_grad():
                trainer.learner.predict(inputs)  # which may fill a cache
        sizes.append(footprint(trainer))
    return sizes


def affordable_buffer_size(config: Config, setup: Setup, dataset: Dataset, rows: Tensor) -> int:
    "The largest buffer within `memory_mb`, up to one that never drops a sample."
    assert config.extras.memory_mb
    classes = len(dataset.classes)
    small = max(2 * classes, 64)
    samples = max(2 * small, WARM_UP) + _MORE_BATCHES * config.protocol.batch_size
    rows = rows[torch.arange(samples) % len(rows)]
    few, many = (
        _footprints(*with_buffer_size(config, setup, size), dataset, rows)
        for size in (small, 2 * small)
    )
    slot = max(0, math.ceil((many[-1] - few[-1]) / small))
    rest = max(max(few) - small * slot, max(many) - 2 * small * slot)
    left = int(config.extras.memory_mb * 1e6) - rest
    if left < slot:
        raise UsageError(
            f"{config.method.name} does not fit in memory_mb={config.extras.memory_mb:g}: "
            f"it keeps {rest / 1e6:.3g} MB beside any buffer"
        )
    if not slot:
        return 0
    return min(left // slot, classes * int(dataset.train_labels.bincount().max()))


def require_within_budget(trainer: Trainer, batch: int) -> None:
    "Refuse to go on with a method that has grown since it was measured."
    budget = trainer.config.extras.memory_mb
    if budget and (kept := footprint(trainer) / 1e6) > budget:
        raise UsageError(
            f"{trainer.config.method.name} has grown to {kept:.4g} MB by batch {batch}, "
            f"which is over memory_mb={budget:g}"
        )
