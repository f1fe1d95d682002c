"""The stream of a run."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._benchmarks.streams import Task, make_stream, mix
from ocar_repro._build.config import TASK_KNOWLEDGE, Config
from ocar_repro._build.presets import BENCHMARKS, Benchmark


def benchmark_of(config: Config) -> Benchmark:
    assert config.benchmark
    return BENCHMARKS[config.benchmark]


def _count_tasks(config: Config, dataset: Dataset) -> int:
    asked, preset = config.protocol.tasks, benchmark_of(config)
    if dataset.domains:
        tasks = int(dataset.domains[0].max()) + 1
        if "tasks" in config.given and config.options.get("tasks", asked) != tasks:
            raise ValueError(f"this data comes in {tasks} tasks, so tasks cannot be changed")
        return tasks
    fitting = max(1, len(dataset.classes) // preset.classes_per_task)
    return asked if "tasks" in config.given else min(asked, fitting)


def settle(config: Config, dataset: Dataset, stop: int | None) -> tuple[Config, list[Task]]:
    "The complete configuration for `dataset`, and its stream up to task `stop`."
    protocol = replace(config.protocol, tasks=_count_tasks(config, dataset))
    if stop and stop > protocol.tasks:
        raise ValueError(f"bad value stop_after_task={stop}: the stream has {protocol.tasks} tasks")
    sizes = {name: getattr(protocol, name) for name in ("tasks", "batch_size", "validation")}
    extras = config.extras
    if dataset.is_ordered and "order" not in config.given - config.hyperparameters.keys():
        is_rearranged = extras.blurry or (extras.class_order and not dataset.domains)
        extras = extras if is_rearranged else replace(extras, order="given")
    stream = make_stream(dataset, seed=config.seed, arrangement=extras, **sizes)
    images = round(len(dataset.train_labels) / len(stream))  # the same for every seed
    batches = max(
        1, math.ceil((images - round(protocol.validation * images)) / protocol.batch_size)
    )
    is_leaky = extras.blurry and not dataset.domains  # then each task has a little of many classes
    classes = len(dataset.classes) if is_leaky else sum(len(task.classes) for task in stream)
    knowledge: Mapping[str, float] = dict.fromkeys(TASK_KNOWLEDGE, batches) | {
        "classes_per_task": classes / len(stream)
    }
    values = {
        name: value if name in config.given else knowledge.get(name, value)
        for name, value in config.hyperparameters.items()
    }
    config = replace(config, protocol=protocol, hyperparameters=values, extras=extras)
    config = replace(config, classes_per_task=knowledge["classes_per_task"])
    stream = stream[:stop]
    if config.method.mixes_tasks:
        options = config.options | {"mixed_tasks": len(stream)}
        return replace(config, options=options), mix(stream, config.seed)
    return config, stream
