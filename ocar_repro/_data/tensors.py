"""A user's tensors."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

from ocar_repro._benchmarks.datasets import Dataset, choose_test_set
from ocar_repro._data.frames import as_column, as_frame, features_of, matched, unmasked, values_in
from ocar_repro._data.images import (
    WHITES,
    Size,
    Span,
    as_square,
    as_viewed,
    common_scale,
    require_size,
    scale_for,
    span_of,
    with_channels_last,
)
from ocar_repro._data.labels import (
    Label,
    as_label,
    class_names,
    match_classes,
    require_classes,
    require_one_spelling,
)
from ocar_repro._data.randomness import fixed_randomness
from ocar_repro._data.storage import (
    MOST_CLASSES,
    MOST_IMAGES,
    Images,
    open_images,
    require_room,
    scratch_file,
    subset,
)
from ocar_repro._limits import Sides

_EXPECTED = (
    "a pair (x, y) of tensors, a Dataset, DataLoader or iterator of (x, y), or a list of those, "
    "one for each task"
)
_MOST_TASKS, _MOST_VALUES = 10_000, 100_000_000  # the second is of one sample


def _is_column(value: object) -> bool:
    return (
        isinstance(value, list)
        or len(getattr(value, "shape", ())) > 0
        or hasattr(value, "to_pylist")
    )


def _is_pair(source: Any) -> bool:
    "Whether `source` is all the inputs and all the labels."
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    return hasattr(source[0], "shape") and _is_column(source[0]) and _is_column(source[1])


def _is_stream(source: Any) -> bool:
    "Whether `source` brings its samples in an order of its own."
    if isinstance(source, torch.utils.data.Dataset):
        return False
    return isinstance(source, DataLoader | Iterator) or (
        isinstance(source, Iterable) and not hasattr(source, "__getitem__")
    )


def _unbatched(items: Iterable[Any], plain: Callable[[Any, Any], Any]) -> Iterator[Any]:
    for item in items:
        pair = item[:2] if isinstance(item, tuple | list) else ()
        columns = [part for part in pair if _is_column(part) or isinstance(part, tuple)]
        if len(columns) == 2 and len(columns[0]) == len(columns[1]):
            yield from zip(*plain(*columns), strict=True)
        else:
            yield item


def _is_list_of_tasks(source: Any) -> bool:
    if not isinstance(source, tuple | list) or _is_pair(source) or not source:
        return False
    first = source[0]
    return _is_pair(first) or _is_stream(first) or isinstance(first, torch.utils.data.Dataset)


def _samples(source: Any, plain: Callable[[Any, Any], Any]) -> Iterable[Any]:
    if _is_pair(source):
        x, y = plain(*source)
        if len(x) != len(y):
            raise ValueError(f"the data has {len(x)} inputs but {len(y)} labels")
        # Iterating over a tensor would make all of its rows at once.
        return ((x[index], y[index]) for index in range(len(x)))
    if isinstance(source, IterableDataset):
        return source
    if _is_stream(source):
        return _unbatched(source, plain)
    if hasattr(source, "__len__") and not isinstance(source, Tensor | np.ndarray | dict | str):
        return (source[index] for index in range(len(source)))
    raise ValueError(f"data must be {_EXPECTED}, not a {type(source).__name__}")


def _length(source: Any) -> int:
    "The number of samples, or 0 if `source` does not say."
    try:
        return len(source[0] if _is_pair(source) else source)
    except TypeError:
        return 0


def _stored_form(given: Any, size: Size | None, scales: Mapping[str, Span]) -> Tensor:
    "One input, with its channels last if it has three axes."
    if isinstance(given, Image.Image):
        require_size(given)
        if size:
            return torch.tensor(as_square(given, size, scales.get(given.mode)))
        given = given if given.mode == "L" else as_viewed(given, scales.get(given.mode))
    x = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    if not 0 < x.numel() <= _MOST_VALUES:
        raise ValueError(f"it has {x.numel():,} values, and must have from 1 to {_MOST_VALUES:,}")
    if x.dtype != torch.uint8 or x.ndim not in (2, 3):
        if size:
            raise ValueError("image_size resizes PIL and uint8 images only")
        x = x.long() if x.dtype in (torch.int32, torch.int64) else x.float()
        if not x.isfinite().all():
            raise ValueError("it holds NaN or infinity")
        return x.permute(1, 2, 0) if x.ndim == 3 else x.reshape(x.shape or 1)
    x = with_channels_last(x[None])[0]
    return torch.tensor(as_square(Image.fromarray(x.squeeze(2).numpy()), size)) if size else x


@dataclass
class _Reading:
    "One pass over the data. Each list has an entry for each sample, the training data first."

    size: Size | None
    scales: Mapping[str, Span] = field(default_factory=dict)
    images: list[Images] = field(default_factory=list)  # but this has one for each split
    labels: list[Label] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    domains: list[int] = field(default_factory=list)
    spans: dict[str, dict[str, Span]] = field(default_factory=dict)

    columns: list[str] | None = None  # of the first table
    left_out: list[str] = field(default_factory=list)

    def plain(self, x: Any, y: Any) -> tuple[Any, Any]:
        "A batch of inputs and of labels that can be indexed by row."
        if (frame := as_frame(x)) is not None:
            if not self.columns:
                self.columns, self.left_out = features_of(frame, "x")
            x = values_in(frame, matched(self.columns, frame.columns, "x"), "x")
        frame = as_frame(y)
        return unmasked(as_column(x)), as_column(y) if frame is None else frame.to_numpy()

    def read(self, splits: Mapping[str, list[Any]]) -> "_Reading":
        with fixed_randomness(splits):
            for split, tasks in splits.items():
                self.images.append(self._collect(tasks, split))
        return self

    def _collect(self, tasks: list[Any], split: str) -> Images:
        file, first, count = scratch_file(), None, 0
        expected = sum(map(_length, tasks))
        for task, source in enumerate(tasks):
            where, index = split + (f" of task {task + 1}" if len(tasks) > 1 else ""), -1
            for index, x in enumerate(self._inputs(source, where)):
                first, count = x if first is None else first, count + 1
                if (x.shape, x.dtype) != (first.shape, first.dtype):
                    raise ValueError(
                        f"sample {index} in the {where} differs from the first in shape or "
                        "type. For pictures, pass set={'image_size': 32}"
                    )
                if max(count, expected) > MOST_IMAGES:
                    raise ValueError(f"the {split} has over {MOST_IMAGES:,} samples")
                if count == 1 or (count > expected and count.bit_count() == 1):  # it may not end
                    require_room((max(count, expected), *x.shape), x.dtype.itemsize)
                file.write(x.numpy().tobytes())
                self.domains.append(task)
            if index < 0:
                raise ValueError(f"the {where} is empty")
        assert first is not None
        return open_images(file, (count, *first.shape), first.dtype)

    def _inputs(self, source: Any, where: str) -> Iterator[Tensor]:
        start = len(self.labels)
        for part in source.datasets if isinstance(source, ChainDataset) else [source]:
            for sample in _samples(part, self.plain):
                place = f"sample {len(self.labels) - start} in the {where}"
                try:
                    if not isinstance(sample, tuple | list) or len(sample) < 2:
                        raise ValueError("it is not a pair (x, y)")
                    x = _stored_form(given := sample[0], self.size, self.scales)
                    self.labels.append(as_label(sample[1]))
                except (ValueError, TypeError) as error:
                    raise ValueError(f"{place}: {error}") from error
                if isinstance(given, Image.Image) and given.mode in WHITES:
                    self.spans.setdefault(given.mode, {})[place] = span_of(given)
                yield x
            self.names += class_names(part, self.labels[len(self.names) :])


def _read(splits: Mapping[str, list[Any]], size: Size | None) -> _Reading:
    reading = _Reading(size).read(splits)
    scales = {mode: common_scale(mode, spans) for mode, spans in reading.spans.items()}
    alone = {(m, scale_for(m, *s)) for m, spans in reading.spans.items() for s in spans.values()}
    if alone != set(scales.items()):
        if any(isinstance(source, Iterator) for tasks in splits.values() for source in tasks):
            raise ValueError("these images need a common scale, so two passes: pass them in a list")
        reading = _Reading(size, scales).read(splits)
    source = splits["training data"][0]
    if isinstance(source, torch.utils.data.Dataset) and not isinstance(source, IterableDataset):
        with fixed_randomness(splits):
            again = [
                _stored_form(s[0], size, scales) for s in islice(_samples(source, reading.plain), 8)
            ]
        if not all(map(torch.equal, again, reading.images[0][torch.arange(len(again))])):
            warnings.warn(
                "the Dataset gives other samples each time, from a generator that cannot be "
                "seeded from outside, so this run can be neither repeated nor resumed",
                stacklevel=2,
            )
    return reading


def load_samples(
    data: Any,
    test_data: Any = None,
    *,
    image_size: Sides | None = None,
    likelihood: Literal["categorical"] | None = None,
) -> Dataset:
    "`data` is one source, whose classes will be dealt into tasks, or a list with one a task."
    given = _is_list_of_tasks(data)
    if given and len(data) > _MOST_TASKS:
        raise ValueError(f"data is a list of {len(data):,} tasks, and the limit is {_MOST_TASKS:,}")
    splits = {"training data": list(data) if given else [data]}
    if test_data is not None:
        if given != _is_list_of_tasks(test_data) or (given and len(data) != len(test_data)):
            raise ValueError("data and test_data must have the same number of tasks")
        splits["test data"] = list(test_data) if given else [test_data]
    reading = _read(splits, image_size)
    bare = [y for y, name in zip(reading.labels, reading.names, strict=True) if not name]
    if not likelihood:
        require_classes(bare)
        require_one_spelling(bare)
    names, x = match_classes(reading.labels, reading.names), reading.images[0]
    number = {name: label for label, name in enumerate(dict.fromkeys(names[: len(x)]))}
    if len(number) > MOST_CLASSES:
        raise ValueError(f"the data has {len(number):,} classes, and the limit is {MOST_CLASSES:,}")
    if unknown := sorted(set(names) - set(number)):
        raise ValueError(f"the class {unknown[0]} has test images but no training images")
    y, domains = torch.tensor([number[name] for name in names]), torch.tensor(reading.domains)
    if test_data is None:
        held = choose_test_set(domains * len(number) + y)
        x, test_x = subset(x, ~held), subset(x, held)
    else:
        held, test_x = torch.arange(len(y)) >= len(x), reading.images[1]
    if (x.shape[1:], x.dtype) != (test_x.shape[1:], test_x.dtype):
        raise ValueError("the training and the test inputs differ in shape or type")
    tasks = (domains[~held], domains[held]) if given else None
    is_ordered = any(map(_is_stream, splits["training data"]))
    parts = x, y[~held], test_x, y[held], list(number), tasks
    return Dataset(*parts, None, is_ordered, reading.columns, reading.left_out)
