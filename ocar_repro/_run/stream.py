"""The stream of a run, and the defaults that have to wait for its data.

The number of tasks follows the data's domains, or shrinks when it has few classes. The
hyperparameters that are knowledge about tasks get the stream's mean, unless the user set them.
"""

import math
from dataclasses import replace

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._benchmarks.harder import imbalanced, long_tail, with_label_noise
from ocar_repro._benchmarks.streams import Task, make_stream, mix
from ocar_repro._build.config import TASK_KNOWLEDGE, Config
from ocar_repro._build.presets import BENCHMARKS, Benchmark
from ocar_repro._errors import UsageError


def benchmark_of(config: Config) -> Benchmark:
    "The benchmark that the configuration of a run names."
    assert config.benchmark
    return BENCHMARKS[config.benchmark]


def _count_tasks(config: Config, dataset: Dataset) -> int:
    asked = config.protocol.tasks
    if dataset.domains:
        tasks = int(dataset.domains[0].max()) + 1
        if "tasks" in config.given and config.options.get("tasks", asked) != tasks:
            raise UsageError(f"this data comes in {tasks} tasks, so tasks cannot be changed")
        return tasks
    fitting = max(1, len(dataset.classes) // benchmark_of(config).classes_per_task)
    return asked if "tasks" in config.given else min(asked, fitting)


def _task_knowledge(config: Config, dataset: Dataset, stream: list[Task]) -> dict[str, float]:
    "The stream's mean for each hyperparameter that is knowledge about tasks."
    protocol = config.protocol
    own = dataset.validation_rows
    samples = round((len(dataset.train_labels) - own) / len(stream))  # the same for every seed
    trained = samples if own else samples - round(protocol.validation * samples)
    kept = float(long_tail(len(dataset.classes), config.extras.imbalance).mean())
    batches = max(1, math.ceil(kept * trained / protocol.batch_size))
    if config.extras.blurry and not dataset.domains:  # each task has a little of many classes
        classes = len(dataset.classes)
    else:
        classes = sum(len(task.classes) for task in stream)
    knowledge: dict[str, float] = dict.fromkeys(TASK_KNOWLEDGE, batches)
    knowledge["classes_per_task"] = classes / len(stream)
    return knowledge


def settle(config: Config, dataset: Dataset, stop: int | None) -> tuple[Config, list[Task]]:
    "The complete configuration for `dataset`, and its stream up to task `stop`."
    protocol = replace(config.protocol, tasks=_count_tasks(config, dataset))
    if stop and stop > protocol.tasks:
        raise UsageError(f"bad value stop_after_task={stop}: the stream has {protocol.tasks} tasks")
    extras = config.extras
    if extras.memory_mb and "memory_size" in config.given:
        raise UsageError("memory_mb decides the buffer's size, so memory_size cannot be set too")
    if dataset.validation_rows and "validation" in config.given:
        raise UsageError("with validation_data nothing is held out, so validation cannot be set")
    if dataset.is_ordered and "order" not in config.given - config.hyperparameters.keys():
        is_rearranged = extras.blurry or (extras.class_order and not dataset.domains)
        if not is_rearranged:
            extras = replace(extras, order="given")
    config = replace(config, protocol=protocol, extras=extras)
    stream = make_stream(
        dataset,
        tasks=protocol.tasks,
        batch_size=protocol.batch_size,
        validation=protocol.validation,
        seed=config.seed,
        arrangement=extras,
    )
    labels = dataset.train_labels
    if extras.imbalance > 1:
        stream = imbalanced(stream, labels, extras.imbalance, protocol.batch_size, config.seed)
    if extras.label_noise:
        stream = with_label_noise(stream, labels, extras.label_noise, config.seed)
    knowledge = _task_knowledge(config, dataset, stream)
    values = {
        name: value if name in config.given else knowledge.get(name, value)
        for name, value in config.hyperparameters.items()
    }
    config = replace(
        config,
        hyperparameters=values,
        classes_per_task=knowledge["classes_per_task"],
        batches_per_task=int(knowledge["teacher_every"]),
    )
    stream = stream[:stop]
    if extras.label_delay >= (batches := sum(len(task.batches) for task in stream)):
        raise UsageError(
            f"bad value label_delay={extras.label_delay}: the run has {batches} batches"
        )
    if config.method.mixes_tasks:
        options = config.options | {"mixed_tasks": len(stream)}
        return replace(config, options=options), mix(stream, config.seed)
    return config, stream
