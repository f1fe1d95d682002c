"""Parsing the numbers of a CSV file, as spreadsheets of any locale write them.

A number has a point or a comma for its decimals, and may have the other between its thousands. Each
column is read both ways. Where both work, as for `1,250`, the other columns settle it, or else the
separator. So does a bare `980` beside it, since whatever writes decimals either keeps all the zeros
at their end or none. If nothing settles it, the file is refused.
"""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from ocar_repro._errors import UsageError


def _read_with(mark: str, cells: "pd.Series[str]") -> "pd.Series[float]":
    "The `cells` as numbers with the decimal `mark`, and NaN for those that are none."
    between = "[" + {".": ",", ",": "."}[mark] + " '’\xa0\u202f]"
    is_grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+([{mark}]\d*)?")
    plain = cells.mask(is_grouped, cells.str.replace(between, "", regex=True))
    plain = plain.mask(plain.str.contains(between), "?").str.replace(mark, ".")
    numbers = pd.to_numeric(plain.str.lower().replace({"true": "1", "false": "0"}), errors="coerce")
    return numbers.astype(float).where(lambda values: values.abs() < 1e38)


def _bare(cells: "pd.Series[str]") -> "pd.Series[str]":
    "The `cells` without their one currency or percent sign, and with any minus in front."
    cells = cells.fillna("").astype(str).str.replace("−", "-")
    signs = set(re.findall("[$€£¥%]", "".join(cells)))
    if len(signs) == 1:
        sign = signs.pop()
        if sign != "%" or cells.str.contains(sign).all():
            cells = cells.str.replace(sign, "").str.strip()
    cells = cells.str.replace(r"^\((.+)\)$", r"-\1", regex=True)  # as accountants write them
    return cells.str.replace(r"^(\d.*)-$", r"-\1", regex=True)


def _decimal_mark(
    cells: "pd.Series[str]", name: object, marks: set[str], separator: str, path: Path
) -> str:
    "The decimal mark of a column that reads both ways. Other columns have shown the `marks`."
    if len(marks) == 1:
        return min(marks)
    marked = cells[cells.str.contains("[.,]")]
    has_comma = "," in marked.iloc[0]
    if len(marked) < len(cells) and marked.str.endswith("0").any():  # it parts the thousands
        return "." if has_comma else ","
    if separator == "," or (not has_comma and len(marked) == len(cells)):
        return "."
    raise UsageError(
        f"{path}, row {marked.index[0]}: {marked.iloc[0]} in the column {name!r} could "
        "have decimals or thousands: save it with no mark between thousands"
    )


def as_numbers(table: pd.DataFrame, path: Path, optional: Collection[str] = ()) -> pd.DataFrame:
    "`table` with every cell a finite number. An `optional` column of other texts stays as it is."
    numbers = table.copy()
    marks: set[str] = set()  # the decimal marks of the columns that read only one way
    ambiguous = {}
    for name, cells in table.items():
        if pd.api.types.is_numeric_dtype(cells) and (cells.astype(float).abs() < 1e38).all():
            if (cells.astype(float) % 1).any():
                marks.add(".")
            continue
        cells = _bare(cells)
        readings = {mark: _read_with(mark, cells) for mark in ".,"}
        fitting = [mark for mark, values in readings.items() if values.notna().all()]
        if len(fitting) == 1:
            marks.add(fitting[0])
        if len(fitting) == 2 and not readings["."].equals(readings[","]):
            ambiguous[name] = cells, readings
        elif fitting:
            numbers[name] = readings[fitting[0]]
        elif name not in optional:
            bad = cells[min(readings.values(), key=lambda values: values.isna().sum()).isna()]
            found = f"holds {bad.iloc[0]:.40}, not a number" if bad.iloc[0] else "is empty"
            raise UsageError(f"{path}, row {bad.index[0]}: the column {name!r} {found}")
    for name, (cells, readings) in ambiguous.items():
        numbers[name] = readings[_decimal_mark(cells, name, marks, table.attrs["separator"], path)]
    return numbers
