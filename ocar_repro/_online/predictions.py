"""Predictions as a table."""

import csv
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from ocar_repro._data.frames import matched
from ocar_repro._data.listing import list_images
from ocar_repro._data.tables import as_numbers, read_table
from ocar_repro._files import as_cell
from ocar_repro._online.learner import OnlineLearner


def _rows(learner: OnlineLearner, names: Sequence[object], x: Any) -> list[list[Any]]:
    answers, chances = learner.predict_with_confidence(x)
    rows = [answer if isinstance(answer, list) else [answer] for answer in answers.tolist()]
    shown = [""] * len(rows) if chances is None else [f"{chance:.4f}" for chance in chances]
    tails = [[cell] if learner.classes else [] for cell in shown]
    return [[str(name), *row, *tail] for name, row, tail in zip(names, rows, tails, strict=True)]


def _table_rows(learner: OnlineLearner, columns: list[str], path: Path) -> list[list[Any]]:
    table = read_table(path, columns[0])
    numbers = as_numbers(table[matched(columns, list(table.columns), path)], path)
    return _rows(learner, [f"{path}:{row}" for row in table.index], numbers)


def _image_rows(learner: OnlineLearner, paths: list[Path], unread: list[Path]) -> Iterator[Any]:
    try:
        yield from _rows(learner, paths, paths)
    except ValueError as error:
        if len(paths) == 1:
            warnings.warn(str(error), stacklevel=2)
            unread += paths
        for path in paths if len(paths) > 1 else ():
            yield from _image_rows(learner, [path], unread)


def write_predictions(learner: OnlineLearner, places: Sequence[Path], out: TextIO) -> None:
    "For the images in `places`, or the rows of those CSV files if the learner takes a table."
    unread, writer = list[Path](), csv.writer(out, lineterminator="\n")
    batches: Iterable[Iterable[list[Any]]]
    if columns := learner.columns:
        batches = [_table_rows(learner, columns, place) for place in places]
        first = next(iter(batches[0]))
    else:
        (first,) = _rows(learner, [""], [Image.new("RGB", (1, 1))])  # or it takes no pictures
        paths = [path for place in places for path in list_images(place)]
        batches = (
            _image_rows(learner, paths[n : n + 64], unread) for n in range(0, len(paths), 64)
        )
    targets = [f"target_{n}" for n in range(1, len(first))]
    writer.writerow(["path", *(["label", "confidence"] if learner.classes else targets)])
    for row in chain.from_iterable(batches):
        writer.writerow(as_cell(cell) if isinstance(cell, str) else cell for cell in row)
    if unread:
        raise ValueError(f"{len(unread)} of the images could not be read, and have no row")
