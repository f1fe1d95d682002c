"""Converting a user's arrays, series and lists, and checking their values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ocar_repro._data.frames import as_column, as_frame, unmasked
from ocar_repro._errors import UsageError

LARGEST = 1e30
LARGEST_UNSCALED = 1e12  # K-FAC sums squares of the inputs, which must stay finite in float32


def as_tensor(values: Any, what: str) -> Tensor:
    "A dense tensor from a tensor, an array, a sparse matrix or lists. Errors call it `what`."
    if isinstance(values, Tensor):
        return values.detach().to_dense()
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        values = unmasked(values)
        array = np.array(values.toarray() if hasattr(values, "toarray") else values, order="C")
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (ValueError, TypeError, RuntimeError) as error:
        kind = type(values).__name__
        raise UsageError(f"{what} must be numbers of one shape, and this {kind} is not") from error


def as_list(y: Any) -> list[Any]:
    "A list with each sample's target. A row of one value becomes that value."
    frame = as_frame(y)
    values = unmasked(as_column(y)) if frame is None else frame.rows()
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        raise UsageError(f"y must have a label for each sample, as in [{values!r:.40}]")
    return [v[0] if isinstance(v, list | tuple) and len(v) == 1 else v for v in values]


def require_bounded(
    values: Tensor, what: str, largest: float = LARGEST, columns: list[str] | None = None
) -> None:
    "Refuse values that are complex, NaN or not below `largest` in size, and name the first."
    if values.is_complex():
        raise UsageError(f"{what} holds complex numbers")
    if values.is_floating_point() and values.numel() and not float(values.abs().max()) < largest:
        place = (~(values.abs().float() < largest)).nonzero()[0].tolist()
        if columns:
            what = f"the column {columns[place[1]]!r} of {what}"
        if what != "it":  # which is one sample already
            what = f"sample {place[0]} of {what}"
        raise UsageError(
            f"{what} holds {values[tuple(place)].item():g}: "
            f"values must be finite and below {largest:g} in size"
        )
