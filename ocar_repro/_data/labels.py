"""Checking a user's labels, and matching the classes of several Datasets.

An `ImageFolder` numbers the folders that it finds. If the test folder lacks one class, its later
numbers mean other classes than in training, and two folders for two tasks both start at 0. So
wherever a Dataset names its classes, they are matched by name.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from ocar_repro._data.listing import DEEPEST, composed
from ocar_repro._data.storage import MOST_CLASSES
from ocar_repro._errors import UsageError

Label = int | float | str  # a float is a whole number that came as one
_FEW = 20  # distinct numbers, which are classes whatever their values
_REGRESSION = 'For regression, use OnlineLearner(model, likelihood="gaussian")'


def label_key(label: Label) -> str:
    "What all the spellings of one whole number, or of one truth value, have in common."
    text = {"true": "1", "false": "0"}.get(str(label).lower(), str(label))
    whole = re.fullmatch(r"([-+]?[0-9]{1,18})([.,]0{1,2})?", text)
    return str(int(whole[1])) if whole else text


def require_one_spelling(labels: Iterable[Label]) -> None:
    """Refuse labels that differ only in case or spacing.

    Single letters may differ in case alone, as those of handwriting do.
    """
    spellings = defaultdict(list)
    for label in dict.fromkeys(labels):
        if isinstance(label, str) and len(label) > 1 and not is_number(label_key(label)):
            spellings[" ".join(label.casefold().split())].append(label)
    if alike := [names for names in spellings.values() if names[1:]]:
        raise UsageError(
            f"the labels {', '.join(map(repr, alike[0][:5]))} look like one class: spell it one "
            'way, or pass likelihood="categorical" if they differ'
        )


def is_number(text: str) -> bool:
    "Whether `text` is how Python writes a whole number that a tensor can hold."
    return text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text


def as_label(y: Any) -> Label:
    "`y` as one whole number or name. Anything else is refused, with what to pass in its place."
    if np.prod(getattr(y, "shape", ())) == 1 and hasattr(y, "item"):
        y = y.item()
    if isinstance(y, int | str) or (isinstance(y, float) and y.is_integer()):
        return y
    fault = "a label must be one whole number or a name, not"
    if isinstance(y, float) and math.isfinite(y):
        raise UsageError(f"{fault} the continuous value {y:g}. {_REGRESSION}")
    if isinstance(y, list | tuple) or getattr(y, "ndim", 0) > 0:
        raise UsageError(
            f"{fault} {len(y)} values. Of one-hot labels, pass the argmax. {_REGRESSION}"
        )
    raise UsageError(f"{fault} {y!r:.60}")


def _text(label: Label) -> str:
    return str(int(label) if isinstance(label, float) else label)


@dataclass(eq=False)
class _Names:
    "One Dataset's name for each of its class numbers."

    by_number: Mapping[Any, str]
    targets: Any  # the label that the Dataset stores for each sample, if it shows them
    hold: bool = True  # every label so far has reached us as the Dataset stores it


# From a sample's index, if known, to the names of its Dataset and its index there.
_Origin = Callable[[int | None], tuple[_Names | None, int | None]]


def _own_names(source: Any) -> _Names | None:
    numbers = getattr(source, "class_to_idx", None)
    classes = getattr(source, "classes", None)
    if isinstance(numbers, Mapping):
        table = {number: name for name, number in reversed(list(numbers.items()))}
    else:
        table = dict(enumerate(classes)) if isinstance(classes, list | tuple | np.ndarray) else {}
    if not table or not all(isinstance(name, str) for name in table.values()):
        return None
    targets = getattr(source, "targets", None)
    if not (hasattr(targets, "__len__") and _same_length(source, targets)):
        if getattr(source, "target_transform", None):
            return None
        targets = None
    # torchvision's MNIST calls a class "7 - seven", which others call 7.
    short = {n: re.sub(r"^(\d) - [a-z]+$", r"\1", composed(name)) for n, name in table.items()}
    return _Names(short, targets)


def _same_length(one: Any, other: Any) -> bool:
    return hasattr(one, "__len__") and hasattr(other, "__len__") and len(one) == len(other)


def _whatever_index(found: tuple[_Names | None, int | None]) -> _Origin:
    return lambda index: found


def _origin(source: Any, depth: int = 0) -> _Origin:
    if depth > DEEPEST * 8:
        raise UsageError(f"the data has over {DEEPEST * 8} Datasets within one another")
    if isinstance(source, ConcatDataset):
        parts = [_origin(part, depth + 1) for part in source.datasets]
        starts = [0, *source.cumulative_sizes]

        def of_part(index: int | None) -> tuple[_Names | None, int | None]:
            if index is None:
                if len({str(n.by_number) for n, _ in (p(None) for p in parts) if n}) > 1:
                    raise UsageError(
                        "a wrapper hides which part of a ConcatDataset a sample is from, and the "
                        "parts name their classes differently: wrap each part, or use a Subset"
                    )
                return None, None
            index %= starts[-1]
            part = bisect_right(starts, index) - 1
            return parts[part](index - starts[part])

        return of_part
    if names := _own_names(source):
        return lambda index: (names, index)
    held = getattr(source, "__dict__", {}).values()
    inner = [value for value in held if isinstance(value, Dataset) and value is not source]
    if not inner and hasattr(source, "dataset"):
        inner = [source.dataset]
    if len(inner) != 1:
        return _whatever_index((None, None))
    origin = _origin(inner[0], depth + 1)
    indices = getattr(source, "indices", None)
    if indices is not None and _same_length(source, indices):
        return lambda index: origin(None if index is None else int(indices[index]))
    return origin if _same_length(source, inner[0]) else _whatever_index(origin(None))


def class_names(source: Any, labels: Sequence[Label]) -> list[str | None]:
    """The class name that `source` has for the label of each of its samples, if any.

    The names belong to the innermost Dataset, so we look through `Subset`, `ConcatDataset` and any
    wrapper around one Dataset. A wrapper or a `target_transform` may have changed the labels on
    purpose, so names count only for a Dataset whose every label reached us as it stores it.
    """
    origin = _origin(source)
    owners = []
    for index, label in enumerate(labels):
        names, row = origin(index)
        if names and names.hold:
            stored = label if row is None or names.targets is None else names.targets[row]
            names.hold = label in names.by_number and np.array_equal(stored, label)
        owners.append(names)
    pairs = zip(owners, labels, strict=True)
    return [names.by_number[label] if names and names.hold else None for names, label in pairs]


def match_classes(labels: Sequence[Label], names: Sequence[str | None]) -> list[str]:
    """The class of each sample.

    A bare number, from a tensor for example, means what it means in the Datasets that have names.
    If those disagree, it is refused.
    """
    meanings: dict[Label, set[str]] = {}
    for label, name in set(zip(labels, names, strict=True)):
        if name is not None:
            meanings.setdefault(label, set()).add(name)
    bare = {label: None for label, name in zip(labels, names, strict=True) if name is None}
    for label in bare:
        if len(found := sorted(meanings.get(label, ()))) > 1:
            raise UsageError(
                f"the label {_text(label)} is the class {found[0]} in one Dataset and {found[1]} "
                "in another, and some data has it without a name. Give that data names as labels"
            )
    if odd := [n for n in bare if n in meanings and _is_other_number(min(meanings[n]), n)]:
        raise UsageError(
            f"the bare label {_text(odd[0])} could be the class of that name, or the one with that "
            f"number, which is named {min(meanings[odd[0]])}: give that data names as labels"
        )
    return [
        name if name is not None else min(meanings.get(label, [_text(label)]))
        for label, name in zip(labels, names, strict=True)
    ]


def _is_other_number(name: str, label: Label) -> bool:
    return name.isdecimal() and int(name) != label


def require_classes(labels: Iterable[Label], is_complete: bool = True) -> None:
    """Refuse numbers that may be regression targets, such as prices.

    Whole numbers are classes if there are at most 20, or if they are a numbering: one that starts
    at 0 or 1, or has no gaps. Unless they are complete, the rest of a numbering may be yet to come.
    """
    values = {label for label in labels if not isinstance(label, str)}
    if len(values) <= _FEW:
        return
    low, high = min(values), max(values)
    from_the_start = 0 <= low and high <= MOST_CLASSES and (low <= 1 or not is_complete)
    if any(value % 1 for value in values) or not (from_the_start or high - low < len(values)):
        raise UsageError(
            f"the labels look like continuous targets, with {len(values)} values from {low:g} to "
            f'{high:g}. {_REGRESSION}. If they are classes, pass likelihood="categorical", or '
            "pass them as strings"
        )
