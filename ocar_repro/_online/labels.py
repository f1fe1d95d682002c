"""Label encoding for a stream, and telling classification from regression.

Labels are matched by their text, so `3`, `3.0` and `"3"` are one class. They come back as the kind
that came first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocar_repro._data.arrays import as_tensor, require_bounded
from ocar_repro._data.labels import (
    as_label,
    is_number,
    label_key,
    require_classes,
    require_one_spelling,
)
from ocar_repro._data.listing import composed
from ocar_repro._data.storage import MOST_CLASSES
from ocar_repro._errors import UsageError

Class = int | str


class Reading(NamedTuple):
    "What the labels of a batch come to."

    likelihood: str
    targets: Tensor  # class indices, or the targets of a regression
    new: dict[int, Class]


class Labels:
    """A label encoder that grows: the user's label for each class index that a method knows.

    `read` changes nothing. Its result goes to `accept` once a batch is accepted.
    """

    def __init__(self, by_index: dict[int, Class], are_classes: bool = True) -> None:
        self.by_index: dict[int, Class] = {}
        self.are_classes = are_classes  # the user has said so
        self._indices: dict[str, int] = {}
        self.add(by_index)

    def add(self, new: dict[int, Class]) -> None:
        "Add the `new` classes."
        self.by_index |= new
        # A label's exact text comes before any other spelling of it.
        self._indices = {label_key(label): index for index, label in new.items()} | self._indices
        self._indices |= {str(label): index for index, label in new.items()}

    def declare(self, classes: Sequence[Any], likelihood: str | None) -> dict[int, Class]:
        "Add the `classes` that the head already stands for, and return them."
        indices, declared = self.encode(classes)
        if len(declared) < len(indices):
            raise UsageError("classes names a label twice")
        self.add(declared)
        self.are_classes = bool(likelihood or declared)
        return declared

    def read(self, values: list[Any], outputs: int, likelihood: str | None) -> Reading:
        "The labels of a batch for a head with this many `outputs`. It changes nothing."
        likelihood = likelihood or likelihood_of(values, outputs)
        if likelihood == "gaussian":
            return Reading(likelihood, regression_targets(values, outputs), {})
        return Reading(likelihood, *self.encode(values))

    def accept(self, reading: Reading) -> None:
        "Add the classes of a batch that has passed every check."
        self.add(reading.new)

    def _key(self, label: Class) -> str:
        return str(label) if str(label) in self._indices else label_key(label)

    def encode(self, y: Sequence[Any]) -> tuple[Tensor, dict[int, Class]]:
        "The class index of each label, and the classes that are new."
        labels = [_as_class(label) for label in y]
        new: dict[str, Class] = {}
        for label in labels:
            if self._key(label) not in self._indices:
                first = next(iter(self.by_index.values()), labels[0])
                new.setdefault(self._key(label), _same_kind(first, label))
        if new and not self.are_classes:
            classes = [*self.by_index.values(), *new.values()]
            require_one_spelling(classes)
            if not isinstance(labels[0], str):
                require_classes(classes, is_complete=False)
        if len(self.by_index) + len(new) > MOST_CLASSES:
            raise UsageError(f"a learner takes at most {MOST_CLASSES:,} classes")
        start = max(self.by_index, default=-1) + 1 if new else 0
        fresh = {key: index for index, key in enumerate(new, start)}
        keys = map(self._key, labels)
        indices = [fresh[key] if key in fresh else self._indices[key] for key in keys]
        return torch.tensor(indices, dtype=torch.long), dict(enumerate(new.values(), start))

    def decode(self, indices: Tensor, like: Any) -> Any:
        "The label of each index: a tensor if they are numbers and `like` is one, else an array."
        labels = [self.by_index[index] for index in indices.tolist()]
        if isinstance(next(iter(self.by_index.values())), str):
            return np.array(labels, dtype=object)
        numbers = torch.tensor(labels) if labels else indices
        return numbers.to(like.device) if isinstance(like, Tensor) else numbers.numpy()


def _as_class(y: Any) -> Class:
    label = as_label(y)
    if isinstance(label, str):
        return composed(label)
    if abs(label) >= 2**63:
        raise UsageError(f"the label {label} is too large for a tensor: pass it as a string")
    return label if isinstance(label, bool) else int(label)


def _same_kind(first: Class, label: Class) -> Class:
    "`label` as a name or as a number, whichever `first` is."
    if isinstance(first, str) == isinstance(label, str):
        return label
    if not (is_number(label_key(first)) and is_number(label_key(label))):
        raise UsageError(f"the labels mix names and numbers, such as {first!r} and {label!r}")
    return str(label) if isinstance(first, str) else int(label_key(label))


def likelihood_of(values: list[Any], outputs: int) -> str:
    """The likelihood that the first batch's targets imply, where the user has named none.

    Floats with a fraction mean regression. Floats that are all whole could mean either, so for a
    network with one output they are refused.
    """
    try:
        y = as_tensor(values, "y")
    except ValueError:
        return "categorical"
    if y.is_floating_point() and ((y % 1 > 0).any() or (outputs == 1 and not y.isfinite().all())):
        return "gaussian"
    if y.is_floating_point() and outputs == 1 and y.numel() == len(y):
        raise UsageError(
            f"targets such as {y.flatten()[0]:.1f} could mean classification or regression: pass "
            'likelihood="categorical" or likelihood="gaussian"'
        )
    return "categorical"


def outputs_for(values: list[Any]) -> int:
    "How many outputs a new network starts with: one for each target, if a sample has several."
    return max(1, len(values[0])) if isinstance(values[0], list | tuple) else 1


def regression_targets(values: list[Any], outputs: int) -> Tensor:
    "The targets of a regression, as (samples, `outputs`) in float64."
    y = as_tensor(values, "y").cpu()
    require_bounded(y, "y")
    if y.ndim > 2 or y[0].numel() != outputs:
        raise UsageError(
            f"for regression the network needs an output for each target: it has {outputs}, "
            f"and y has {y[0].numel()} for each sample"
        )
    return y.double().view(len(y), outputs)
