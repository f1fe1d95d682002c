"""Summarise results/runs/cifar100 in the package, so that the book's results need no clone."""

import csv
from pathlib import Path

from ocar_repro._report.summary import summarise

FIELDS = ["benchmark", "method", "seed", "eval", "acc", "aaa", "wc_acc", "probed_acc"]


def summary(folder: Path) -> list[list[object]]:
    """A method's name is followed by any settings that are not its defaults."""
    (table,) = summarise(folder)
    records = [
        record | {"method": row.label.removesuffix(" (refresh_every=1)")}
        for row in table.rows
        for record in row.records
    ]
    rows = [[record[field] for field in FIELDS] for record in records]
    rounded = [[round(v, 4) if isinstance(v, float) else v for v in row] for row in rows]
    return sorted(rounded, key=lambda row: row[:4])


if __name__ == "__main__":
    with open("ocar_repro/recorded.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [FIELDS, *summary(Path("results/runs/cifar100"))]
        )
