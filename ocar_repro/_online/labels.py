"""Labels, there and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocar_repro._data.labels import (
    as_label,
    is_number,
    label_key,
    require_one_spelling,
    require_streamed_classes,
)
from ocar_repro._data.listing import composed
from ocar_repro._data.storage import MOST_CLASSES
from ocar_repro._online.inputs import as_tensor, require_ordinary

Class = int | str
Sightings = dict[int, tuple[int, int]]  # how often each whole number came, and when first


def _plain(y: Any) -> Class:
    label = as_label(y)
    if isinstance(label, str):
        return composed(label)
    if abs(label) >= 2**63:
        raise ValueError(f"the label {label} is too large for a tensor: pass it as a string")
    return label if isinstance(label, bool) else int(label)


class Labels:
    "The user's label for each number that a method knows."

    def __init__(self, by_number: dict[int, Class], sightings: Sightings | None = None) -> None:
        self.by_number, self._numbers = dict[int, Class](), dict[str, int]()
        self.sightings = sightings  # None, if the labels are known to be classes
        self.enter(by_number)

    def enter(self, new: dict[int, Class], sightings: Sightings | None = None) -> None:
        self.by_number |= new
        self.sightings = sightings or self.sightings
        self._numbers = {label_key(label): n for n, label in new.items()} | self._numbers
        self._numbers |= {str(label): number for number, label in new.items()}

    def _key(self, label: Class) -> str:
        return str(label) if str(label) in self._numbers else label_key(label)

    def sighted(self, y: Sequence[Any], outputs: int) -> Sightings | None:
        "The sightings once `y` has joined them, unless they show measurements."
        if self.sightings is None or any(isinstance(label, str) for label in y):
            return None
        seen, before = dict(self.sightings), sum(count for count, _ in self.sightings.values())
        for place, label in enumerate(map(int, y), before):
            count, first = seen.get(label, (0, place))
            seen[label] = count + 1, first
        if len(seen) > len(self.sightings) and not 0 <= min(seen) <= max(seen) < outputs:
            require_streamed_classes(seen)
        return seen

    def read(self, y: Sequence[Any]) -> tuple[Tensor, dict[int, Class]]:
        "The number of each label, and the classes that are new."
        labels, new = [_plain(label) for label in y], dict[str, Class]()
        for label in labels:
            if self._key(label) not in self._numbers:
                first = next(iter(self.by_number.values()), labels[0])
                new.setdefault(self._key(label), _like(first, label))
        if new and self.sightings is not None:
            require_one_spelling([*self.by_number.values(), *new.values()])
        if len(self.by_number) + len(new) > MOST_CLASSES:
            raise ValueError(f"a learner takes at most {MOST_CLASSES:,} classes")
        start = max(self.by_number, default=-1) + 1 if new else 0
        fresh = {key: number for number, key in enumerate(new, start)}
        numbers = [
            fresh[key] if key in fresh else self._numbers[key] for key in map(self._key, labels)
        ]
        return torch.tensor(numbers, dtype=torch.long), dict(enumerate(new.values(), start))

    def name(self, numbers: Tensor, like: Any) -> Any:
        "A tensor for a tensor `like`, if the labels are numbers. Otherwise an array."
        labels = [self.by_number[number] for number in numbers.tolist()]
        if isinstance(next(iter(self.by_number.values())), str):
            return np.array(labels, dtype=object)
        named = torch.tensor(labels) if labels else numbers
        return named.to(like.device) if isinstance(like, Tensor) else named.numpy()


def _like(first: Class, label: Class) -> Class:
    if isinstance(first, str) == isinstance(label, str):
        return label
    if not (is_number(label_key(first)) and is_number(label_key(label))):
        raise ValueError(f"the labels mix names and numbers, such as {first!r} and {label!r}")
    return str(label) if isinstance(first, str) else int(label_key(label))


def likelihood_of(values: list[Any], outputs: int) -> str:
    try:
        y = as_tensor(values, "y")
    except ValueError:
        return "categorical"
    if not y.is_floating_point() or any(isinstance(value, str) for value in values):
        return "categorical"
    if (y % 1 > 0).any() or (outputs == 1 and not y.isfinite().all()):
        return "gaussian"
    if outputs == 1 and y.numel() == len(y):
        raise ValueError(
            f"targets such as {y.flatten()[0]:.1f} could be classes or measurements: pass "
            'likelihood="categorical" or likelihood="gaussian"'
        )
    return "categorical"


def outputs_for(values: list[Any]) -> int:
    "How many outputs a new network starts with: one for each target, if a sample has several."
    return max(1, len(values[0])) if isinstance(values[0], list | tuple) else 1


def as_targets(values: list[Any], outputs: int) -> Tensor:
    y = as_tensor(values, "y").cpu()
    require_ordinary(y, "y", largest=1e30)
    if y.ndim > 2 or y[0].numel() != outputs:
        raise ValueError(
            f"for regression the network needs an output for each target: it has {outputs}, "
            f"and y has {y[0].numel()} for each sample"
        )
    return y.double().view(len(y), outputs)
