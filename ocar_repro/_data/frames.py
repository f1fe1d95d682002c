"""Data frames of pandas, polars or Arrow, to which Narwhals gives one interface.

A column is found by its name. If no name is exactly right, one that differs only in case or spacing
will do.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ocar_repro._data.listing import composed
from ocar_repro._errors import UsageError


def column_name(name: object) -> str:
    "A column's name, with its accents composed, its spaces single and its levels joined."
    text = " ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return " ".join(composed(text).split())


def is_named_row(row: Any) -> bool:
    "Whether `row` is one sample whose values have names: a Series, a dict or a named tuple."
    return isinstance(row, pd.Series | dict) or hasattr(row, "_asdict")


def as_frame(x: Any) -> Any:
    "`x` as a frame of narwhals with tidy names, or None if it is no table."
    if isinstance(x, list | tuple) and x and all(map(is_named_row, x)):
        x = pd.DataFrame([row._asdict() if hasattr(row, "_asdict") else dict(row) for row in x])
    elif isinstance(x, np.ndarray) and x.dtype.names:
        x = pd.DataFrame(x)
    elif isinstance(x, Tensor | np.ndarray | list | tuple):
        return None
    if isinstance(x, pd.DataFrame):
        x = x.set_axis(list(map(column_name, x.columns)), axis=1)
        sparse = {n: t.subtype for n, t in x.dtypes.items() if isinstance(t, pd.SparseDtype)}
        x = x.astype(sparse) if sparse else x
    try:
        frame = nw.from_native(x, pass_through=True)
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        if isinstance(frame, nw.DataFrame):
            return frame.rename({name: column_name(name) for name in frame.columns})
    except nw.exceptions.DuplicateError as error:
        raise UsageError(f"two columns have one name: {' '.join(str(error).split())}") from error
    return None


def unmasked(values: Any) -> Any:
    "What a masked array hides is missing, as NaN is."
    if not np.ma.isMaskedArray(values):
        return values
    if not values.mask.any():
        return values.data
    masked: Any = values
    return masked.astype(float if values.dtype.kind in "biuf" else object).filled(np.nan)


def as_column(values: Any) -> Any:
    "A list for a series of any library, or an array with one axis. Anything else stays as it is."
    if hasattr(values, "to_pylist") and not hasattr(values, "columns"):
        return values.to_pylist()
    if not isinstance(values, Tensor) and len(getattr(values, "shape", ())) == 1:
        return (values.to_list if hasattr(values, "to_list") else unmasked(values).tolist)()
    return values


def find_column(name: str, names: Sequence[str]) -> str | None:
    "The one of `names` that is `name`, or else the only one that differs from it in case alone."
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def matched(wanted: Sequence[str], names: Sequence[str], where: object) -> list[str]:
    "What the `wanted` columns are called among `names`."
    exact = set(names)
    found = []
    rest = list(exact - set(wanted))
    for name in wanted:
        if (other := name if name in exact else find_column(name, rest)) is None:
            raise UsageError(f"{where} has no column {name!r}")
        found.append(other)
    return found


def values_in(frame: Any, columns: Sequence[str], where: object) -> Tensor:
    "The `columns` as float64, with NaN where a cell is missing."
    schema = frame.schema
    for name in columns:
        if not (schema[name].is_numeric() or schema[name] in (nw.Boolean, nw.Object)):
            kind = str(schema[name]).partition("(")[0].lower()
            raise UsageError(
                f"the column {name!r} of {where} holds {kind} values: make it numbers, or drop it"
            )
    try:
        values = [frame[name].cast(nw.Float64).to_numpy() for name in columns]
    except (ValueError, TypeError) as error:
        odd = [name for name in columns if schema[name] == nw.Object]
        raise UsageError(f"one of the columns {odd} of {where} holds no numbers") from error
    return torch.from_numpy(np.stack(values, 1, dtype=np.float64, casting="unsafe"))


NAMED_AS_COUNTER = re.compile(r"|id|index|level_0|unnamed: \d+(\.\d+)?|__index_level_0__", re.I)


def counters_in(frame: Any, names: Sequence[str], where: object) -> list[str]:
    """The columns among `names` that count the rows, and so are no features.

    One that is named like a row's number need not be in order. If its numbers repeat, it may be a
    feature or a subject's number, and it is refused since we cannot tell which.
    """
    counters = []
    for name in names:
        is_numeric = frame[name].dtype.is_numeric()
        values = frame[name].cast(nw.Float64).to_numpy() if is_numeric else np.zeros(0)
        if (values % 1 != 0).any():
            continue
        if name.lower() in ("id", "index") and len(np.unique(values)) < len(values):
            raise UsageError(
                f"the column {name!r} of {where} is named like a row's number, but repeats: "
                "drop it, or rename it if it is a feature"
            )
        if NAMED_AS_COUNTER.fullmatch(name):
            counters.append(name)
        elif len(values) >= 20 and (np.diff(values) == 1).all():
            warnings.warn(f"{name!r} of {where} only counts the rows, so is left out", stacklevel=2)
            counters.append(name)
    return counters
