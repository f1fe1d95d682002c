"""Loading a user's tensors, torch Datasets and DataLoaders for a run.

Each sample is encoded by a `Schema` and written to a file, so a large Dataset never sits in memory.
PIL images and `uint8` arrays are images, which are normalised later. Labels are numbered in order
of first appearance, so their values cannot affect a result.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ChainDataset, IterableDataset

from ocar_repro._benchmarks.datasets import Dataset, choose_test_set
from ocar_repro._data.frames import as_column, as_frame, is_named_row, unmasked
from ocar_repro._data.images import WHITES, Span, common_scales, scale_for, span_of
from ocar_repro._data.labels import (
    Label,
    as_label,
    class_names,
    match_classes,
    require_classes,
    require_one_spelling,
)
from ocar_repro._data.randomness import fixed_randomness
from ocar_repro._data.schema import NetworkInput, Schema
from ocar_repro._data.sources import is_list_of_tasks, is_stream, sample_count, samples_of
from ocar_repro._data.storage import (
    MOST_CLASSES,
    MOST_IMAGES,
    Images,
    joined,
    open_images,
    require_room,
    scratch_file,
    subset,
)
from ocar_repro._errors import UsageError
from ocar_repro._limits import Sides

_MOST_TASKS = 10_000


@dataclass
class _Reading:
    "One pass over the data. Each list has an entry for each sample, the training data first."

    schema: Schema
    images: list[Images] = field(default_factory=list)  # but this has one for each split
    labels: list[Label] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    domains: list[int] = field(default_factory=list)
    spans: dict[str, dict[str, Span]] = field(default_factory=dict)

    def indexable(self, x: Any, y: Any) -> tuple[Any, Any]:
        "A batch of inputs and of labels that can be indexed by row."
        if (frame := as_frame(x)) is not None:
            x = self._table(frame)
        frame = as_frame(y)
        return unmasked(as_column(x)), as_column(y) if frame is None else frame.to_numpy()

    def _table(self, frame: Any) -> Tensor:
        if not self.images:  # the training data, which is read first
            self.schema = self.schema.with_columns(frame, "x")
        return self.schema.encode_table(frame, "x")

    def encode(self, sample: Any) -> Tensor:
        "One input. The first sets the type of the rest."
        if is_named_row(sample):
            return self._table(as_frame([sample]))[0]
        x = self.schema.encode_sample(sample)
        if self.schema.dtype is None:
            self.schema = replace(self.schema, dtype=x.dtype)
        return x

    def read(self, splits: Mapping[str, list[Any]]) -> "_Reading":
        with fixed_randomness(splits):
            for split, tasks in splits.items():
                self.images.append(self._collect(tasks, split))
        return self

    def _collect(self, tasks: list[Any], split: str) -> Images:
        "Write the inputs of one split to a file."
        file = scratch_file()
        first: Tensor | None = None
        count = 0
        expected = sum(map(sample_count, tasks))
        for task, source in enumerate(tasks):
            where = f"{split} of task {task + 1}" if len(tasks) > 1 else split
            index = -1
            for index, x in enumerate(self._inputs(source, where)):
                if first is None:
                    first = x
                count += 1
                if (x.shape, x.dtype) != (first.shape, first.dtype):
                    raise UsageError(
                        f"sample {index} in the {where} differs from the first in shape or "
                        "type. For pictures, pass set={'image_size': 32}"
                    )
                if max(count, expected) > MOST_IMAGES:
                    raise UsageError(f"the {split} has over {MOST_IMAGES:,} samples")
                # A stream may never end, so the disk is checked again whenever the count doubles.
                if count == 1 or (count > expected and count.bit_count() == 1):
                    require_room((max(count, expected), *x.shape), x.dtype.itemsize)
                file.write(x.numpy().tobytes())
                self.domains.append(task)
            if index < 0:
                raise UsageError(f"the {where} is empty")
        assert first is not None
        return open_images(file, (count, *first.shape), first.dtype)

    def _inputs(self, source: Any, where: str) -> Iterator[Tensor]:
        start = len(self.labels)
        for part in source.datasets if isinstance(source, ChainDataset) else [source]:
            for sample in samples_of(part, self.indexable):
                place = f"sample {len(self.labels) - start} in the {where}"
                try:
                    if not isinstance(sample, tuple | list) or len(sample) < 2:
                        raise UsageError("it is not a pair (x, y)")
                    given = sample[0]
                    x = self.encode(given)
                    self.labels.append(as_label(sample[1]))
                except (ValueError, TypeError) as error:
                    raise UsageError(f"{place}: {error}") from error
                if isinstance(given, Image.Image) and given.mode in WHITES:
                    self.spans.setdefault(given.mode, {})[place] = span_of(given)
                yield x
            self.names += class_names(part, self.labels[len(self.names) :])


def _read(splits: Mapping[str, list[Any]], schema: Schema) -> _Reading:
    """Read all the data, and again if need be.

    Images of floats share one scale, which is known only once all have been seen. If it is not the
    one that each would get alone, they are read a second time.
    """
    reading = _Reading(schema).read(splits)
    scales = common_scales(reading.spans)
    alone = {(m, scale_for(m, *s)) for m, spans in reading.spans.items() for s in spans.values()}
    if alone != set(scales.items()):
        if any(isinstance(source, Iterator) for tasks in splits.values() for source in tasks):
            raise UsageError("these images need a common scale, so two passes: pass them in a list")
        reading = _Reading(replace(schema, scales=scales)).read(splits)
    _warn_if_unrepeatable(splits, reading)
    return reading


def _warn_if_unrepeatable(splits: Mapping[str, list[Any]], reading: _Reading) -> None:
    "Read a Dataset's first samples again, to see whether `fixed_randomness` has fixed them."
    source = splits["training data"][0]
    if not isinstance(source, torch.utils.data.Dataset) or isinstance(source, IterableDataset):
        return
    with fixed_randomness(splits):
        samples = islice(samples_of(source, reading.indexable), 8)
        again = [reading.encode(sample[0]) for sample in samples]
    if not all(map(torch.equal, again, reading.images[0][torch.arange(len(again))])):
        warnings.warn(
            "the Dataset gives other samples each time, from a generator that cannot be "
            "seeded from outside, so this run can be neither repeated nor resumed",
            stacklevel=3,
        )


def load_samples(
    data: Any,
    test_data: Any = None,
    validation_data: Any = None,
    *,
    image_size: Sides | None = None,
    likelihood: Literal["categorical"] | None = None,
) -> Dataset:
    "Load `data`: one source, whose classes will be dealt into tasks, or a list with one a task."
    has_tasks = is_list_of_tasks(data)
    if has_tasks and len(data) > _MOST_TASKS:
        raise UsageError(f"data is a list of {len(data):,} tasks, and the limit is {_MOST_TASKS:,}")
    splits = {"training data": list(data) if has_tasks else [data]}
    for name, source in {"test_data": test_data, "validation_data": validation_data}.items():
        if source is None:
            continue
        if has_tasks != is_list_of_tasks(source) or (has_tasks and len(data) != len(source)):
            raise UsageError(f"data and {name} must have the same number of tasks")
        splits[name.replace("_", " ")] = list(source) if has_tasks else [source]
    resizes = bool(image_size)
    network = NetworkInput(takes_integers=None, image_size=image_size, resizes_bytes=resizes)
    reading = _read(splits, Schema(network))
    bare = [y for y, name in zip(reading.labels, reading.names, strict=True) if not name]
    if not likelihood:
        require_classes(bare)
        require_one_spelling(bare)
    names = match_classes(reading.labels, reading.names)
    inputs = dict(zip(splits, reading.images, strict=True))
    x = inputs["training data"]
    number = {name: label for label, name in enumerate(dict.fromkeys(names[: len(x)]))}
    if len(number) > MOST_CLASSES:
        raise UsageError(f"the data has {len(number):,} classes, and the limit is {MOST_CLASSES:,}")
    rows = dict(
        zip(splits, torch.arange(len(names)).split([*map(len, inputs.values())]), strict=True)
    )
    for split in list(splits)[1:]:
        kind = split.split()[0]
        if unknown := {names[row] for row in rows[split].tolist()} - number.keys():
            raise UsageError(f"the class {min(unknown)} has {kind} images but no training images")
        if (x.shape[1:], x.dtype) != (inputs[split].shape[1:], inputs[split].dtype):
            raise UsageError(f"the training and the {kind} inputs differ in shape or type")
    y = torch.tensor([number[name] for name in names])
    domains = torch.tensor(reading.domains)
    train = rows["training data"]
    if test_data is None:
        held = choose_test_set((domains * len(number) + y)[train])
        x, inputs["test data"] = subset(x, ~held), subset(x, held)
        train, rows["test data"] = train[~held], train[held]
    test = rows["test data"]
    validation = rows.get("validation data", train[:0])
    train = torch.cat([train, validation])
    return Dataset(
        train_inputs=joined(x, inputs["validation data"]) if len(validation) else x,
        train_labels=y[train],
        test_inputs=inputs["test data"],
        test_labels=y[test],
        classes=list(number),
        domains=(domains[train], domains[test]) if has_tasks else None,
        is_ordered=any(map(is_stream, splits["training data"])),
        columns=reading.schema.columns,
        left_out=list(reading.schema.left_out),
        validation_rows=len(validation),
    )
