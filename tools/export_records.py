"""Summarise results/runs/cifar100 in the package, so that the book's results need no clone."""

import csv
import json
from pathlib import Path

FIELDS = ["benchmark", "method", "seed", "eval", "acc", "aaa", "wc_acc", "probed_acc"]


def summary(folder: Path) -> list[list[object]]:
    records = [json.loads(path.read_bytes()) for path in folder.rglob("result.json")]
    rows = [[record[field] for field in FIELDS] for record in records]
    rounded = [[round(v, 4) if isinstance(v, float) else v for v in row] for row in rows]
    return sorted(rounded, key=lambda row: row[:4])


if __name__ == "__main__":
    with open("ocar_repro/recorded.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [FIELDS, *summary(Path("results/runs/cifar100"))]
        )
