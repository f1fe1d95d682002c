"""Iterating over what a user may pass as data: a pair (x, y), a Dataset or a stream of batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ocar_repro._errors import UsageError

_EXPECTED = (
    "a pair (x, y) of tensors, a Dataset, DataLoader or iterator of (x, y), or a list of those, "
    "one for each task"
)
Indexable = Callable[[Any, Any], tuple[Any, Any]]  # makes a batch's x and y indexable by row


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


def is_stream(source: Any) -> bool:
    "Whether `source` brings its samples in an order of its own."
    if isinstance(source, torch.utils.data.Dataset):
        return False
    return isinstance(source, DataLoader | Iterator) or (
        isinstance(source, Iterable) and not hasattr(source, "__getitem__")
    )


def _unbatched(items: Iterable[Any], indexable: Indexable) -> Iterator[Any]:
    for item in items:
        pair = item[:2] if isinstance(item, tuple | list) else ()
        columns = [part for part in pair if _is_column(part) or isinstance(part, tuple)]
        if len(columns) == 2 and len(columns[0]) == len(columns[1]):
            yield from zip(*indexable(*columns), strict=True)
        else:
            yield item


def is_list_of_tasks(source: Any) -> bool:
    "Whether `source` is a list with a source for each task."
    if not isinstance(source, tuple | list) or _is_pair(source) or not source:
        return False
    first = source[0]
    return _is_pair(first) or is_stream(first) or isinstance(first, torch.utils.data.Dataset)


def samples_of(source: Any, indexable: Indexable) -> Iterable[Any]:
    "The samples of `source` one at a time, whether or not it holds them in batches."
    if _is_pair(source):
        x, y = indexable(*source)
        if len(x) != len(y):
            raise UsageError(f"the data has {len(x)} inputs but {len(y)} labels")
        # Iterating over a tensor would make all of its rows at once.
        return ((x[index], y[index]) for index in range(len(x)))
    if isinstance(source, IterableDataset):
        return source
    if is_stream(source):
        return _unbatched(source, indexable)
    if hasattr(source, "__len__") and not isinstance(source, Tensor | np.ndarray | dict | str):
        return (source[index] for index in range(len(source)))
    raise UsageError(f"data must be {_EXPECTED}, not a {type(source).__name__}")


def sample_count(source: Any) -> int:
    "The number of samples, or 0 if `source` does not say."
    try:
        return len(source[0] if _is_pair(source) else source)
    except TypeError:
        return 0
