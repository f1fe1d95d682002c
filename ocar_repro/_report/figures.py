"""The figures of one table: its metrics, its accuracy after each task, and its costs.

A figure with hundreds of rows cannot be read, so a long table is drawn by its rows of highest Acc,
and the title says so. Sizes are in inches, and grow with the number and length of the labels.
"""

import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ocar_repro._report.summary import COSTS, Row, Table
from ocar_repro.plots import method_color

_MOST_ROWS = 40
_MOST_CURVES = 20
_CHARACTER_WIDTH = 0.085
_MARKERS = "osD^v<>"


def marker(index: int) -> str:
    "The marker of the line with this index. Markers repeat after the seventh."
    return _MARKERS[index % len(_MARKERS)]


def plain_label(name: str, width: int = 45) -> str:
    "A label for matplotlib: `name` on at most three lines, and never read as mathematics."
    return textwrap.fill(name, width, max_lines=3, placeholder=" …").replace("$", r"\$")


def legend_labels(names: Iterable[str]) -> list[str]:
    "Labels for a legend. Each starts with a space: a leading underscore would hide it."
    return [f" {plain_label(name)}" for name in names]


def _width(labels: list[str]) -> float:
    return _CHARACTER_WIDTH * max(len(line) for label in labels for line in label.split("\n"))


def _height_with_legend(labels: list[str]) -> float:
    lines = sum(label.count("\n") + 1 for label in labels)
    return max(3.2, 0.8 + 0.22 * lines)


def _best_rows(table: Table, most: int) -> Table:
    if len(table.rows) <= most:
        return table
    rows = sorted(table.rows, key=lambda row: -row.by_seed("Acc").mean())[:most]
    title = f"{table.title}: the {most} of {len(table.rows)} rows with the highest Acc"
    return replace(table, title=title, rows=rows)


def draw_metrics(table: Table, figure: Figure) -> None:
    "A panel for each metric: our mean ± sd, and the published one where it compares."
    table = _best_rows(table, _MOST_ROWS)
    columns = table.filled_columns()
    labels = [plain_label(row.label) for row in table.rows]
    margin = max(1.5, _width(labels))
    row_height = 0.27 + 0.14 * max(label.count("\n") for label in labels)
    figure.set_size_inches(max(5, margin + 1.5 * len(columns)), 1.3 + row_height * len(labels))
    axes = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for ax, column in zip(axes, columns, strict=True):
        for y, row in enumerate(table.rows):
            scores = row.by_seed(column)
            color = method_color(row.method)
            ax.errorbar(scores.mean(), y, xerr=np.nan_to_num(scores.std()), fmt="o", color=color)
            if paper := table.paper(row.method).get(column):
                mean, sd = paper
                ax.errorbar(mean, y + 0.3, xerr=sd, fmt="d", color="0.55", markersize=4)
        ax.set(xlabel=f"{column} (%)", ylim=(len(table.rows) - 0.3, -0.5))
        ax.grid(axis="y", color="0.92")
        ax.margins(x=0.15)
    axes[0].set_yticks(range(len(table.rows)), labels)
    title = plain_label(table.title, 1000)
    if table.published_methods:
        title += "; diamonds are published"
    figure.suptitle(title, fontsize="medium", wrap=True)


def _average_accuracy(row: Row) -> pd.DataFrame:
    "The mean test accuracy of the tasks so far, with a row for each seed and a column per task."
    matrices = {record["seed"]: record["test_accuracy"] for record in row.records}
    means = [
        [np.mean(scores) if scores else np.nan for scores in matrix] for matrix in matrices.values()
    ]
    return pd.DataFrame(means)


def draw_tasks(table: Table, figure: Figure) -> None:
    "Average accuracy after each task, on the test data of the tasks so far: mean ± sd over seeds."
    table = _best_rows(table, _MOST_CURVES)
    labels = legend_labels(row.label for row in table.rows)
    figure.set_size_inches(max(7.5, 6 + _width(labels)), _height_with_legend(labels))
    methods_repeat = len({row.method for row in table.rows}) < len(table.rows)
    alpha = min(0.15, 0.5 / len(table.rows))
    ax = figure.subplots()
    lines = []
    for index, row in enumerate(table.rows):
        accuracy = _average_accuracy(row)
        tasks = np.arange(accuracy.shape[1]) + 1
        mean = accuracy.mean()
        sd = accuracy.std()
        color = f"C{index % 10}" if methods_repeat else method_color(row.method)
        lines += ax.plot(tasks, mean, marker=marker(index), markersize=4, color=color)
        ax.fill_between(tasks, mean - sd, mean + sd, color=color, alpha=alpha, linewidth=0)
    title = plain_label(table.title, 60)
    ax.set(xlabel="After task", ylabel="Test accuracy so far (%)", title=title)
    ax.locator_params(axis="x", integer=True)
    figure.legend(lines, labels, loc="outside right upper")


def draw_costs(table: Table, figure: Figure) -> None:
    "Acc against the training time, and against the learner's memory footprint."
    table = _best_rows(table, _MOST_CURVES)
    labels = legend_labels(row.label for row in table.rows)
    figure.set_size_inches(7 + _width(labels), _height_with_legend(labels))
    costs = table.filled_columns(COSTS) or list(COSTS)
    axes = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for ax, cost in zip(axes, costs, strict=True):
        uses: Counter[str] = Counter()  # the marker tells rows of one colour apart
        for row in table.rows:
            color = method_color(row.method)
            acc = row.by_seed("Acc").mean()
            ax.plot(row.by_seed(cost).mean(), acc, marker(uses[color]), color=color)
            uses[color] += 1
        ax.set(xlabel=cost)
        ax.update_datalim([(0, table.rows[0].by_seed("Acc").mean())])
        ax.margins(0.1)
        ax.set_xlim(left=0)
    axes[0].set(ylabel="Acc (%)", title=plain_label(table.title, 40))
    figure.legend(axes[0].lines, labels, loc="outside right upper")
