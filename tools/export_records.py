"""Summarise the records that the book shows in the package, so that it needs no clone."""

import csv
from pathlib import Path

from ocar_repro import load_runs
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


def write_fisher_parts(folder: Path, out: str) -> None:
    """The study's rows are named by their folders."""
    runs = load_runs(folder).rename(columns=lambda name: name.removeprefix("config."))
    runs["row"] = [Path(path).parent.name for path in runs["path"]]
    columns = ["row", "seed", "acc", "aaa", "wc_acc", "lr", "damping", "penalty_weight"]
    runs[columns].to_csv(out, index=False, float_format="%.6g", lineterminator="\n")


if __name__ == "__main__":
    with open("ocar_repro/recorded.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [FIELDS, *summary(Path("results/runs/cifar100"))]
        )
    write_fisher_parts(Path("results/studies/fisher-parts"), "ocar_repro/fisher_parts.csv")
