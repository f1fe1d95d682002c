"""The CSV file of `ocar predict`: a row of path, label and confidence for each sample.

Images are read a few at a time, so a folder of any size takes little memory. One that cannot be
read costs only its own row, and the command then ends with an error. A spreadsheet would take a
cell that starts with `=` for a formula, so such a cell gets an apostrophe before it.
"""

import csv
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from ocar_repro._data.frames import matched
from ocar_repro._data.listing import list_images
from ocar_repro._data.number_formats import as_numbers
from ocar_repro._data.tables import read_table
from ocar_repro._errors import UsageError
from ocar_repro._files import as_cell
from ocar_repro._online.learner import OnlineLearner


def _rows(learner: OnlineLearner, names: Sequence[object], x: Any) -> list[list[Any]]:
    "For each sample its name, and then its label and confidence, or its targets."
    answers, confidence = learner.predict_with_confidence(x)
    classifies = bool(learner.classes)
    rows = []
    for index, (name, answer) in enumerate(zip(names, answers.tolist(), strict=True)):
        row = [str(name), *answer] if isinstance(answer, list) else [str(name), answer]
        if classifies:
            row.append("" if confidence is None else f"{confidence[index]:.4f}")
        rows.append(row)
    return rows


def _table_rows(learner: OnlineLearner, columns: list[str], path: Path) -> list[list[Any]]:
    table = read_table(path, columns[0])
    numbers = as_numbers(table[matched(columns, list(table.columns), path)], path)
    return _rows(learner, [f"{path}:{row}" for row in table.index], numbers)


def _image_rows(learner: OnlineLearner, paths: list[Path], unread: list[Path]) -> Iterator[Any]:
    try:
        yield from _rows(learner, paths, paths)
    except UsageError as error:
        if len(paths) == 1:
            warnings.warn(str(error), stacklevel=2)
            unread += paths
        else:  # find the one at fault
            for path in paths:
                yield from _image_rows(learner, [path], unread)


def write_predictions(learner: OnlineLearner, places: Sequence[Path], out: TextIO) -> None:
    "Predict the images in `places`, or the rows of those CSV files if the learner takes a table."
    writer = csv.writer(out, lineterminator="\n")
    unread: list[Path] = []
    batches: Iterable[Iterable[list[Any]]]
    if columns := learner.columns:
        batches = [_table_rows(learner, columns, place) for place in places]
        first = next(iter(batches[0]))
    else:
        (first,) = _rows(learner, [""], [Image.new("RGB", (1, 1))])  # raises if it takes no images
        paths = [path for place in places for path in list_images(place)]
        batches = (
            _image_rows(learner, paths[n : n + 64], unread) for n in range(0, len(paths), 64)
        )
    targets = [f"target_{n}" for n in range(1, len(first))]
    writer.writerow(["path", *(["label", "confidence"] if learner.classes else targets)])
    for row in chain.from_iterable(batches):
        writer.writerow(as_cell(cell) if isinstance(cell, str) else cell for cell in row)
    if unread:
        raise UsageError(f"{len(unread)} of the images could not be read, and have no row")
