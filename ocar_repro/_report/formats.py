"""Tables as plain text, Markdown and CSV.

A row's name comes from the user, and could be read as markup, or by a spreadsheet as a formula.
So each cell is escaped on its way out.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ocar_repro._files import as_cell
from ocar_repro._report.summary import MEASURES, Table, differing_settings, interval
from ocar_repro._report.tables import INDENT, Best, Section


def as_text(section: Section) -> str:
    "Plain text, with the columns aligned to the left."
    heading, lines = section
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([heading, *padded])


def _escape_markdown(text: str) -> str:
    bold = "**" if isinstance(text, Best) else ""
    text = re.sub(r"([\\`*_\[\]<>|&$~^@#])", r"\\\1", text.replace("\n", " "))
    return bold + re.sub(f"^{INDENT}", "&nbsp;&nbsp;", text) + bold


def as_markdown(section: Section) -> str:
    "A Markdown table under its heading in bold."
    heading, lines = section
    header, *body = ("| " + " | ".join(map(_escape_markdown, line)) + " |" for line in lines)
    alignment = "|:--" + "|--:" * (len(lines[0]) - 1) + "|"
    return "\n".join([f"**{_escape_markdown(heading)}**", "", header, alignment, *body])


def _csv_lines(table: Table, baseline: str) -> Iterator[dict[str, Any]]:
    base = table.baseline(baseline)
    settings = differing_settings(table.benchmark, table.rows)
    for index, row in enumerate(table.rows):
        own_settings = " ".join(f"{name}={values[index]}" for name, values in settings.items())
        for column in MEASURES:
            scores = row.by_seed(column)
            if scores.empty:
                continue
            paired = row.differences(base, column)
            low, high = interval(paired)
            published_mean, published_sd = table.paper(row.method).get(column, (np.nan, np.nan))
            yield {
                "table": as_cell(table.title),
                "method": as_cell(row.label),
                "metric": column,
                "seeds": len(scores),
                "mean": scores.mean(),
                "sd": scores.std(),
                "published": published_mean,
                "published_sd": published_sd,
                "difference": scores.mean() - published_mean,
                "baseline": as_cell(base.label),
                "paired_seeds": len(paired),
                "paired": paired.mean(),
                "paired_sd": paired.std(),
                "unequal_terms": own_settings,
                "paired_low": low,
                "paired_high": high,
            }


def as_csv(tables: Sequence[Table], baseline: str) -> str:
    "CSV with a line for each row and metric, and the numbers unrounded."
    lines = [line for table in tables for line in _csv_lines(table, baseline)]
    return pd.DataFrame(lines).to_csv(index=False, lineterminator="\n")
