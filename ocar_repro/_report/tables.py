"""The report's tables, as cells of plain text that any format can write."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from ocar_repro._report.summary import (
    COLUMNS,
    COSTS,
    PUBLISHED_FIELDS,
    TRANSFER,
    Row,
    Table,
    differing_settings,
    interval,
    recorded,
)

INDENT = "  "  # starts the name of a line that belongs to the method above it


class Best(str):
    "A cell with the best mean of its column, which Markdown and LaTeX set in bold."


class Section(NamedTuple):
    "A table ready to print: its heading, and its lines of cells, of which the first is the header."

    heading: str
    lines: list[list[str]]


def format_cell(values: "pd.Series[float]", seeds: int, sign: str = "") -> str:
    """Mean ± standard deviation of `values`, and their count unless that is `seeds`.

    With `sign="+"`, a positive mean shows its sign.
    """
    if values.empty:
        return ""
    text = f"{values.mean():{sign}.1f}"
    if len(values) > 1:
        text += f" ± {values.std():.1f}"
    if len(values) != seeds:
        text += f" (n={len(values)})"
    return text


def _our_cells(row: Row, columns: Iterable[str], seeds: int) -> list[str]:
    return [format_cell(row.by_seed(column), seeds) for column in columns]


def _highest_means(table: Table) -> dict[str, float]:
    "For each score in which two rows or more compete."
    means = {c: pd.Series([row.by_seed(c).mean() for row in table.rows]) for c in COLUMNS}
    return {column: values.max() for column, values in means.items() if values.count() > 1}


def _interval_cell(differences: "pd.Series[float]") -> str:
    return "{:+.1f} to {:+.1f}".format(*interval(differences)) if len(differences) > 1 else ""


def _published_cells(table: Table, method: str, columns: Iterable[str]) -> list[str]:
    cells = {column: f"{mean:.1f} ± {sd:.1f}" for column, (mean, sd) in table.paper(method).items()}
    return [cells.get(column, "") for column in columns]


def _gaps_to_published(table: Table, row: Row, columns: Iterable[str]) -> list[str]:
    cells = {
        column: f"{row.by_seed(column).mean() - mean:+.1f}"
        for column, (mean, _) in table.paper(row.method).items()
        if len(row.by_seed(column))
    }
    return [cells.get(column, "") for column in columns]


def _means(table: Table, detailed: bool) -> Section:
    columns = table.filled_columns(COLUMNS | COSTS if detailed else COLUMNS)
    settings = differing_settings(table.benchmark, table.rows) if detailed else {}
    highest = _highest_means(table) if detailed else {}
    no_settings = [""] * len(settings)
    last_row = {row.method: row for row in table.rows}
    lines = [["Method", "Seeds", *columns, *settings]]
    for index, row in enumerate(table.rows):
        seeds = len(row.by_seed("Acc"))
        own_settings = [values[index] for values in settings.values()]
        cells = [
            Best(cell) if row.by_seed(column).mean() == highest.get(column) else cell
            for column, cell in zip(columns, _our_cells(row, columns, seeds), strict=True)
        ]
        lines.append([row.label, str(seeds), *cells, *own_settings])
        if not table.paper(row.method):
            continue
        if row is last_row[row.method]:  # the published line stands once for a method
            count = table.published_seeds(row.method)
            cells = _published_cells(table, row.method, columns)
            lines.append([f"{INDENT}published", count, *cells, *no_settings])
        gaps = _gaps_to_published(table, row, columns)
        lines.append([f"{INDENT}difference", "", *gaps, *no_settings])
    return Section(table.title, lines)


def _paired_differences(table: Table, baseline: str, detailed: bool) -> list[Section]:
    base = table.baseline(baseline)
    columns = table.filled_columns()
    lines = []
    for row in table.rows:
        seeds = len(row.differences(base, "Acc"))
        if seeds and row is not base:
            cells = [format_cell(row.differences(base, column), seeds, "+") for column in columns]
            lines.append([row.label, str(seeds), *cells])
            if detailed and seeds > 1:
                cells = [_interval_cell(row.differences(base, column)) for column in columns]
                lines.append([f"{INDENT}95% interval", "", *cells])
    if not lines:
        return []
    heading = f"Paired differences from {base.label}, on shared seeds"
    return [Section(heading, [["Method", "Seeds", *columns], *lines])]


def sections(table: Table, baseline: str = "er", detailed: bool = False) -> list[Section]:
    """The means over seeds, and the paired differences from `baseline` if there are any.

    `detailed` adds each row's costs, the settings of the protocol in which the rows differ, a mark
    on the best scores, and intervals on the differences.
    """
    return [_means(table, detailed), *_paired_differences(table, baseline, detailed)]


def forgetting(table: Table) -> list[Section]:
    "Forgetting and backward transfer; no section if no run has them."
    lines = []
    for row in table.rows:
        if seeds := len(row.by_seed("Forgetting")):
            lines.append([row.label, str(seeds), *_our_cells(row, TRANSFER, seeds)])
    if not lines:
        return []
    heading = "What the last task left of the earlier ones, in points"
    return [Section(heading, [["Method", "Seeds", *TRANSFER], *lines])]


def ranking(table: Table) -> list[Section]:
    "A ranking by Acc of a user's methods, the published rows and the package's records."
    has_own_method = any("method_code" in row.records[0]["config"] for row in table.rows)
    if not table.published_methods or not (has_own_method or table.benchmark == "cifar100-wide"):
        return []
    columns = list(PUBLISHED_FIELDS)
    entries: list[tuple[float, Row, list[str]]] = []  # Acc, the row, and its cells
    for source, rows in [("your runs", table.rows), ("ocar_repro", recorded(table.benchmark))]:
        for row in rows:
            acc = row.by_seed("Acc")
            cells = [source, str(len(acc)), *_our_cells(row, columns, len(acc))]
            entries.append((acc.mean(), row, cells))
    for method in table.published_methods:
        mean, _ = table.paper(method)["Acc"]
        count = table.published_seeds(method)
        cells = ["published", count, *_published_cells(table, method, columns)]
        entries.append((mean, Row(method, method, []), cells))
    entries.sort(key=lambda entry: -entry[0])
    settings = differing_settings(table.benchmark, [row for _, row, _ in entries])
    lines = [["Method", "Source", "Seeds", *columns, *settings]]
    for index, (_, row, cells) in enumerate(entries):
        lines.append([row.label, *cells, *(values[index] for values in settings.values())])
    return [Section("Your methods among the published rows and the records of ocar_repro", lines)]


def not_run(table: Table) -> str:
    "The `ocar sweep` command for the published methods that `table` lacks; empty if there is none."
    present = {row.method for row in table.rows}
    absent = ",".join(method for method in table.published_methods if method not in present)
    if not absent:
        return ""
    return f"ocar sweep --benchmark {table.benchmark} --methods {absent} --seeds 0 --out DIR"
