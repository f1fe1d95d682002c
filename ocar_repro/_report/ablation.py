"""Ablations: finding the settings that were varied, and drawing the scores against each.

No record says that it belongs to an ablation. So for each setting, we group the runs that agree in
everything else. A group with two values or more is a line, and the lines on one data set share a
figure.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ocar_repro._build.config import TASK_KNOWLEDGE
from ocar_repro._build.extras import with_usual_values
from ocar_repro._legends import legend_labels, line_styles, plain_label
from ocar_repro._report.summary import Record, Row, Table, describe, grouped
from ocar_repro.plots import method_color

_NOT_ABLATED = {"benchmark", "method", "method_code", "seed", "eval", "mixed_tasks", "class_order"}
_NOT_ABLATED |= {"online_accuracy"}
# A value that a run derives from the varied one, such as Adam's rate, does not keep runs apart.
_DERIVED = {
    "optimizer": {"lr"},
    "input_size": {"image_size"},
    "blurry": {"order"},
    "network": {"image_size"},
    "memory_mb": {"memory_size"},
}
_MOST_LINES = 10

Line = list[tuple[Any, Row]]  # each value of the setting, with its runs


@dataclass(frozen=True)
class Ablation:
    "An ablation of one setting on one data set, with a labelled line for each group of runs."

    title: str
    setting: str
    lines: dict[str, Line]


def _config(record: Record) -> Record:
    return with_usual_values(record["config"])


def _other_settings(record: Record, key: str) -> Record:
    "What must agree between the runs on one line of the ablation of `key`."
    free = {key, "seed", "eval", "online_accuracy", "mixed_tasks", *_DERIVED.get(key, ())}
    if key not in TASK_KNOWLEDGE:
        free |= TASK_KNOWLEDGE
    stop = None if record["tasks"] == record["config"]["tasks"] else record["tasks"]
    return {k: v for k, v in _config(record).items() if k not in free} | {"stop_after_task": stop}


def _is_varied_alone(points: list[list[Record]], key: str) -> bool:
    "False if the runs at one value differ in a derived setting, which their mean would hide."
    for runs in points:
        configs = [_config(record) for record in runs]
        for derived in _DERIVED.get(key, ()):
            if len({json.dumps(config[derived]) for config in configs if derived in config}) > 1:
                return False
    return True


def _label(ours: Record, others: list[Record]) -> str:
    "The method's name, with the settings that tell this line from its other lines."
    method: str = ours["method"]
    siblings = [other for other in others if other["method"] == method]
    differing = {k: v for k, v in ours.items() if any(other.get(k) != v for other in siblings)}
    return f"{method} ({describe(differing)})" if differing else method


def _lines(records: list[Record], key: str) -> dict[str, Line]:
    found: list[tuple[Record, Line]] = []
    with_key = [record for record in records if key in _config(record)]
    for group in grouped(with_key, lambda record: _other_settings(record, key)):
        points = grouped(group, lambda record: _config(record)[key])
        if len(points) > 1 and _is_varied_alone(points, key):
            line = [(_config(runs[0])[key], Row("", runs[0]["method"], runs)) for runs in points]
            found.append((_other_settings(group[0], key), line))
    all_settings = [settings for settings, _ in found]
    return {_label(settings, all_settings): line for settings, line in found[:_MOST_LINES]}


def ablations(tables: Sequence[Table]) -> Iterator[Ablation]:
    "The ablations among the runs of `tables`. The runs of one line may be in different tables."
    records = [record for table in tables for row in table.rows for record in row.records]
    for group in grouped(records, lambda record: [record["benchmark"], record["data"]]):
        values: dict[str, set[str]] = {}
        for record in group:
            for key, value in _config(record).items():
                values.setdefault(key, set()).add(json.dumps(value))
        for key in sorted(values.keys() - _NOT_ABLATED):
            if len(values[key]) > 1 and (lines := _lines(group, key)):
                yield Ablation(group[0]["benchmark"], key, lines)


class _SettingAxis:
    """The axis of the varied setting.

    Numbers get a linear scale, or a logarithmic one if they span more than a factor of ten. Other
    values are evenly spaced.
    """

    def __init__(self, values: list[Any]) -> None:
        distinct = list({str(value): value for value in values}.values())
        self.is_numeric = all(type(value) in (int, float) for value in distinct)
        self.values = sorted(distinct) if self.is_numeric else sorted(distinct, key=str)
        self.positions = {
            str(value): value if self.is_numeric else index
            for index, value in enumerate(self.values)
        }

    def position(self, value: Any) -> Any:
        return self.positions[str(value)]

    def apply(self, ax: Axes) -> None:
        if self.is_numeric and 0 < 10 * self.values[0] < self.values[-1]:
            ax.set_xscale("log")
        if len(self.values) <= 8 or not self.is_numeric:
            names = [f"{v:g}" if self.is_numeric else plain_label(str(v)) for v in self.values]
            ax.set_xticks(list(self.positions.values()), names)
            ax.minorticks_off()
        ax.margins(x=0.08 if self.is_numeric else 0.3)


def _describe_seeds(rows: list[Row]) -> str:
    counts = [len(row.by_seed("Acc")) for row in rows]
    if min(counts) < max(counts):
        return f"mean ± sd over {min(counts)} to {max(counts)} seeds"
    return "one seed" if counts[0] == 1 else f"mean ± sd over {counts[0]} seeds"


def _draw_lines(lines: list[Line], column: str, axis: _SettingAxis, ax: Axes) -> None:
    styles = line_styles(method_color(line[0][1].method) for line in lines)
    for line, style in zip(lines, styles, strict=True):
        points = sorted(line, key=lambda point: axis.position(point[0]))
        scores = [row.by_seed(column) for _, row in points]
        ax.errorbar(
            [axis.position(value) for value, _ in points],
            [by_seed.mean() for by_seed in scores],
            np.nan_to_num([by_seed.std() for by_seed in scores]),
            fmt=style["marker"] + (style["linestyle"] if axis.is_numeric else ""),
            color=style["color"],
            capsize=2,
        )


def draw_ablation(ablation: Ablation, figure: Figure) -> None:
    "An ablation's figure: Acc and AAA against the setting, as mean ± sd over seeds."
    lines = list(ablation.lines.values())
    rows = [row for line in lines for _, row in line]
    axis = _SettingAxis([value for line in lines for value, _ in line])
    columns = [name for name in ("Acc", "AAA") if any(len(row.by_seed(name)) for row in rows)]
    figure.set_size_inches(8, 3 + 0.2 * len(lines))
    axes = figure.subplots(1, len(columns), squeeze=False)[0]
    for ax, column in zip(axes, columns, strict=True):
        _draw_lines(lines, column, axis, ax)
        axis.apply(ax)
        ax.set(xlabel=plain_label(ablation.setting), ylabel=f"{column} (%)")
    figure.suptitle(f"{plain_label(ablation.title)}: {_describe_seeds(rows)}", fontsize="medium")
    labels = legend_labels(ablation.lines)
    figure.legend(axes[0].containers, labels, loc="outside lower center", ncols=2)
