"""The figures of one table: its metrics, accuracy after each task, stability gap and costs.

A figure with hundreds of rows cannot be read, so a long table is drawn by its rows of highest Acc,
and the title says so. Sizes are in inches, and grow with the number and length of the labels.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ocar_repro._errors import UsageError
from ocar_repro._legends import display_name, legend_labels, line_styles, plain_label
from ocar_repro._report.summary import COSTS, Row, Table
from ocar_repro._run.records import read_curve
from ocar_repro.plots import method_color

_MOST_ROWS = 40
_MOST_CURVES = 20
_CHARACTER_WIDTH = 0.085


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


def _styles(table: Table) -> list[dict[str, Any]]:
    return line_styles(method_color(row.method) for row in table.rows)


def draw_metrics(table: Table, figure: Figure) -> None:
    "A panel for each metric: our mean ± sd, and the published one where it compares."
    table = _best_rows(table, _MOST_ROWS)
    columns = table.filled_columns()
    labels = [plain_label(display_name(row.label)) for row in table.rows]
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
    alpha = min(0.15, 0.5 / len(table.rows))
    ax = figure.subplots()
    lines = []
    for row, style in zip(table.rows, _styles(table), strict=True):
        accuracy = _average_accuracy(row)
        tasks = np.arange(accuracy.shape[1]) + 1
        mean = accuracy.mean()
        sd = accuracy.std()
        lines += ax.plot(tasks, mean, markersize=4, **style)
        ax.fill_between(tasks, mean - sd, mean + sd, color=style["color"], alpha=alpha, linewidth=0)
    title = plain_label(table.title, 60)
    ax.set(xlabel="After task", ylabel="Test accuracy so far (%)", title=title)
    ax.locator_params(axis="x", integer=True)
    figure.legend(lines, labels, loc="outside right upper")


def first_task_curves(row: Row) -> pd.DataFrame:
    """The validation accuracy of task 1 by batch, with a column for each seed that counts for AAA.

    A seed that was scored less often than another is interpolated.
    """
    curves = {}
    for seed, record in row.records_by_seed("AAA").items():
        with suppress(OSError, UsageError):  # a record may have been copied without its curve
            curve = read_curve(Path(record["path"]), record["tasks"])
            curves[seed] = curve[curve["eval_task"] == 1].set_index("batch")["accuracy"]
    return pd.DataFrame(curves).sort_index().interpolate("index", limit_area="inside")


def draw_gap(table: Table, figure: Figure) -> None:
    "The stability gap: the validation accuracy of the first task, as the mean over seeds."
    table = _best_rows(table, _MOST_CURVES)
    ax = figure.subplots()
    names = []
    for row, style in zip(table.rows, _styles(table), strict=True):
        if seeds := len((curves := first_task_curves(row)).columns):
            style.update(marker="", linewidth=1)
            ax.plot(curves.mean(axis=1, skipna=False), **style)
            (name,) = legend_labels([row.label])
            names.append(f"{name}, {seeds} seed{'s' * (seeds > 1)}")
    title = plain_label(table.title, 60)
    ax.set(xlabel="Batch", ylabel="Accuracy on task 1 (%)", ylim=(0, 102), title=title)
    if names:
        figure.set_size_inches(6.5 + _width(names), _height_with_legend(names))
        figure.legend(ax.lines, names, loc="outside right upper")


def draw_costs(table: Table, figure: Figure) -> None:
    "Acc against the training time, the processor time, the FLOPs and the memory footprint."
    table = _best_rows(table, _MOST_CURVES)
    labels = legend_labels(row.label for row in table.rows)
    costs = table.filled_columns(COSTS) or list(COSTS)
    figure.set_size_inches(2 + 2.5 * len(costs) + _width(labels), _height_with_legend(labels))
    axes = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for ax, cost in zip(axes, costs, strict=True):
        for row, style in zip(table.rows, _styles(table), strict=True):
            acc = row.by_seed("Acc").mean()
            ax.plot(row.by_seed(cost).mean(), acc, style["marker"], color=style["color"])
        ax.set(xlabel=cost)
        ax.update_datalim([(0, table.rows[0].by_seed("Acc").mean())])
        ax.margins(0.1)
        ax.set_xlim(left=0)
    axes[0].set(ylabel="Acc (%)", title=plain_label(table.title, 40))
    figure.legend(axes[0].lines, labels, loc="outside right upper")
