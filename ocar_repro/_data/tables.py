"""Loading a CSV file of features or of image paths, with its rows as the order of the stream.

Spreadsheets save tables in several dialects, which CleverCSV tells apart. The header is the first
row that names the column we are looking for, so a title may stand above it. Labels are read as
text, so `007` and `NA` are classes like any other.
"""

import csv
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import clevercsv
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset, choose_test_set
from ocar_repro._data.frames import NAMED_AS_COUNTER, as_frame, column_name, find_column
from ocar_repro._data.images import Size, decode
from ocar_repro._data.labels import label_key, require_classes, require_one_spelling
from ocar_repro._data.number_formats import as_numbers
from ocar_repro._data.schema import Schema
from ocar_repro._data.storage import MOST_CLASSES, MOST_IMAGES, Images, subset
from ocar_repro._errors import UsageError
from ocar_repro._limits import Resampling, Sides

_PATHS = ("path", "file", "image", "filename", "filepath", "file_name", "file_path", "image_path")
_SPLITS = {"train": False, "training": False, "test": True, "testing": True}
_MOST_BYTES = 2_000_000_000
_MOST_COLUMNS = 100_000


def _dialect(path: Path, wanted: str) -> tuple[str, int, list[str]]:
    "The separator, the number of rows above the header, and the names in it."
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, 60))
    if max((line.count(mark) for line in lines for mark in ",;\t"), default=0) >= _MOST_COLUMNS:
        raise UsageError(f"it has over {_MOST_COLUMNS:,} columns")
    start = next((n for n, line in enumerate(lines) if wanted.casefold() in line.casefold()), 0)
    sample = "".join(line[:2000].rstrip("\n") + "\n" for line in lines[start:])
    marks = [mark for mark in ",;\t|" if mark in "".join(lines[start : start + 2])]
    found = clevercsv.Detector().detect(sample, delimiters=marks) if marks[1:] else None
    separator = (found and found.delimiter) or [*marks, ","][0]
    rows = [
        list(map(column_name, row))
        for row in csv.reader(lines, skipinitialspace=True, delimiter=separator)
    ]
    named = (n for n, row in enumerate(rows) if wanted.casefold() in map(str.casefold, row))
    header = next(named, max(range(len(rows)), key=lambda n: sum(map(bool, rows[n])), default=0))
    return separator, header, rows[header] if rows else []


def _parse(path: Path, wanted: str, texts: Collection[str]) -> pd.DataFrame:
    separator, skipped, names = _dialect(path, wanted)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"it has two columns called {twice[0]!r}")
    # One column more than the header has, to catch a row that is too long.
    options: dict[str, Any] = {"names": range(len(names) + 1), "sep": separator}
    options |= {"keep_default_na": False, "skipinitialspace": True, "encoding": "utf-8-sig"}
    kinds = {n: str for n, name in enumerate(names) if separator == ";" or name.casefold() in texts}
    options |= {"dtype": kinds, "skip_blank_lines": False, "low_memory": False}
    table: pd.DataFrame = pd.read_csv(path, skiprows=skipped + 1, **options)
    if not isinstance(table.index, pd.RangeIndex):
        raise UsageError(f"row {skipped + 2} has more cells than the header")
    table.index += skipped + 2  # as a spreadsheet numbers its rows
    words = [n for n, kind in table.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)]
    for place in words:
        table[place] = table[place].fillna("").astype(str).str.strip()
    is_empty = table.isna() | table.eq("")
    if len(long := table.index[~is_empty[len(names)]]):
        raise UsageError(f"row {long[0]} has more cells than the header")
    kept = {
        n: name or f"Unnamed: {n}" for n, name in enumerate(names) if name or not is_empty[n].all()
    }
    table = table.loc[~is_empty.all(axis=1), list(kept)].rename(columns=kept)
    table.attrs["separator"] = separator
    return table


def read_table(path: Path, wanted: str, texts: Collection[str] = ()) -> pd.DataFrame:
    "Read a CSV file with a `wanted` column, indexed by row number. The `texts` stay text."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file: name a CSV file")
    if path.stat().st_size > _MOST_BYTES:
        raise UsageError(f"{path} is over {_MOST_BYTES // 10**9} GB: pass its data as tensors")
    try:
        table = _parse(path, wanted, texts)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise UsageError(f"cannot read {path}: {str(error).strip()}") from error
    if not 0 < len(table) <= MOST_IMAGES:
        raise UsageError(f"{path} has {len(table):,} rows, and must have 1 to {MOST_IMAGES:,}")
    return table


def _filled(table: pd.DataFrame, name: str, path: Path) -> "pd.Series[str]":
    "The column `name`, which must have no empty cell."
    if len(empty := table.index[table[name] == ""]):
        raise UsageError(f"{path}, row {empty[0]}: the column {name!r} is empty")
    return table[name]


def _images(cells: "pd.Series[str]", path: Path, size: Size, resample: str) -> Images:
    files = []
    for row, cell in cells.items():
        spellings = (
            path.parent / Path(text).expanduser() for text in (cell, cell.replace("\\", "/"))
        )
        if not (found := next((file for file in spellings if file.is_file()), None)):
            raise FileNotFoundError(f"{path}, row {row}: there is no file {path.parent / cell}")
        files.append(found)
    return decode(path, files, size, resample=resample)


def _held_out(table: pd.DataFrame, groups: Tensor, path: Path) -> Tensor:
    "A mask of the test rows: those that `split` names, or else a fifth of each of the `groups`."
    if "split" not in table:
        return choose_test_set(groups)
    is_test = table["split"].str.lower().map(_SPLITS)
    if len(odd := table["split"][is_test.isna()]):
        raise UsageError(f"{path}, row {odd.index[0]}: split is {odd.iloc[0]!r}, not train or test")
    if is_test.all():
        raise UsageError(f"{path} has no row whose split is train")
    return torch.tensor(is_test.tolist()) if is_test.any() else choose_test_set(groups)


def _numbered(cells: "pd.Series[str]", held: Tensor, what: str) -> tuple[Tensor, list[str]]:
    "Each cell's number, in the order in which the training rows bring them."
    names = list(cells[~held.numpy()].unique())
    numbers = cells.map({name: number for number, name in enumerate(names)})
    if len(unknown := cells[numbers.isna()]):
        raise UsageError(f"the {what} {unknown.iloc[0]} has test rows but no training rows")
    return torch.tensor(numbers.to_numpy(dtype=np.int64)), names


def _classes(cells: "pd.Series[str]", is_categorical: bool) -> "pd.Series[str]":
    "Each label, in the shortest of its spellings that the file has."
    spellings = sorted(cells.unique(), key=lambda name: (len(name), name), reverse=True)
    names = {label_key(name): name for name in spellings}
    labels = cells.map({name: names[label_key(name)] for name in spellings})
    if not is_categorical:
        require_one_spelling(spellings)
        values = pd.to_numeric(labels.str.replace(",", "."), errors="coerce")
        if values.notna().all() and not labels.str.match(r"0\d").any():
            require_classes(values.unique().tolist())
    return labels


def load_table(
    file: Path | None = None,
    *,
    label_column: str = "label",
    likelihood: Literal["categorical"] | None = None,
    image_size: Sides = 32,
    interpolation: Resampling = "bicubic",
) -> Dataset:
    """Load a CSV file with a label in each row, and the path of an image or some features.

    Without a column of paths, every column is a feature but the label, `split`, `task` and any that
    only counts the rows.
    """
    if file is None:
        raise UsageError("the csv benchmark needs --data FILE.csv")
    path, wanted = file.expanduser().resolve(), column_name(label_column)
    table = read_table(path, wanted, {wanted.casefold(), *_PATHS, "split", "task"})
    if (label := find_column(wanted, list(table.columns))) is None:
        found = ", ".join(table.columns[:8])
        if len(table.columns) > 8:
            found += ", …"
        raise UsageError(f"{path} has no column {wanted!r}: set label_column to one of {found}")
    special = {name: name.casefold() for name in table.columns if name != label}
    if wanted.casefold() in special.values() and label_column == "label":
        raise UsageError(f"{path} has two columns called 'label'")
    table = table.rename(
        columns={k: v for k, v in special.items() if v in (*_PATHS, "split", "task")}
    )
    labels = _classes(_filled(table, label, path).map(column_name), is_categorical=bool(likelihood))
    if not 2 <= (count := labels.nunique()) <= MOST_CLASSES:
        raise UsageError(f"{path} has {count:,} classes, and must have 2 to {MOST_CLASSES:,}")
    tasks = _filled(table, "task", path) if "task" in table and label != "task" else None
    groups = pd.factorize(labels if tasks is None else tasks + "\n" + labels)[0]
    held = _held_out(table, torch.tensor(groups), path)
    y, classes = _numbered(labels, held, "class")
    domains = None if tasks is None else _numbered(tasks, held, "task")[0]
    schema = Schema()
    if paths := [name for name in _PATHS if name in table and name != label]:
        x = _images(_filled(table, paths[0], path), path, image_size, interpolation)
    else:
        rest = table.drop(columns=[label, "split", "task"], errors="ignore")
        may_be_text = list(filter(NAMED_AS_COUNTER.fullmatch, rest.columns))
        frame = as_frame(as_numbers(rest, path, may_be_text))
        schema = schema.with_columns(frame, path)
        x = schema.encode_table(frame, path)
    return Dataset(
        train_inputs=subset(x, ~held),
        train_labels=y[~held],
        test_inputs=subset(x, held),
        test_labels=y[held],
        classes=classes,
        domains=None if domains is None else (domains[~held], domains[held]),
        is_ordered=True,
        columns=schema.columns,
        left_out=list(schema.left_out),
    )
