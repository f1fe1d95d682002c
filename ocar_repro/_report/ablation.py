"""Ablations."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ocar_repro._build.config import TASK_KNOWLEDGE
from ocar_repro._build.extras import with_usual_values
from ocar_repro._report.summary import Record, Row, Table, grouped
from ocar_repro.plots import method_color

_NO_SETTINGS = {"benchmark", "method", "method_code", "seed", "eval", "mixed_tasks", "class_order"}
_DERIVED = {"optimizer": {"lr"}, "input_size": {"image_size"}, "blurry": {"order"}}
_DERIVED |= {"network": {"image_size"}}
_MOST_LINES = 10


@dataclass(frozen=True)
class Ablation:
    title: str
    setting: str
    lines: dict[str, list[tuple[Any, Row]]]  # for each label, the runs at each value


def _config(record: Record) -> Record:
    return with_usual_values(record["config"])


def _rest(record: Record, key: str) -> Record:
    free = {key, "seed", "eval", "mixed_tasks", *_DERIVED.get(key, ())}
    free |= TASK_KNOWLEDGE if key not in TASK_KNOWLEDGE else set()
    stop = None if record["tasks"] == record["config"]["tasks"] else record["tasks"]
    return {k: v for k, v in _config(record).items() if k not in free} | {"stop_after_task": stop}


def _lines(records: list[Record], key: str) -> dict[str, list[tuple[Any, Row]]]:
    found = []
    for group in grouped([r for r in records if key in _config(r)], lambda r: _rest(r, key)):
        points = grouped(group, lambda r: _config(r)[key])
        if len(points) > 1 and _is_varied_alone(points, key):
            rows = [(_config(p[0])[key], Row("", p[0]["method"], p)) for p in points]
            found.append((_rest(group[0], key), rows))
    lines = {}
    for rest, rows in found[:_MOST_LINES]:
        twins = [other for other, _ in found if other["method"] == rest["method"]]
        odd = ", ".join(f"{k}={v}" for k, v in rest.items() if any(t.get(k) != v for t in twins))
        lines[rest["method"] + (f" ({odd})" if odd else "")] = rows
    return lines


def _is_varied_alone(points: list[list[Record]], key: str) -> bool:
    "Runs that also differ in a derived value would be averaged into one point."
    mixed = (
        len({json.dumps(_config(r)[k]) for r in p if k in _config(r)}) > 1
        for p in points
        for k in _DERIVED.get(key, ())
    )
    return not any(mixed)


def ablations(tables: Sequence[Table]) -> Iterator[Ablation]:
    records = [record for table in tables for row in table.rows for record in row.records]
    for group in grouped(records, lambda r: [r["benchmark"], r["data"]]):
        values: dict[str, set[str]] = {}
        for record in group:
            for key, value in _config(record).items():
                values.setdefault(key, set()).add(json.dumps(value))
        for key in sorted(values.keys() - _NO_SETTINGS):
            if len(values[key]) > 1 and (lines := _lines(group, key)):
                yield Ablation(group[0]["benchmark"], key, lines)


def draw_ablation(ablation: Ablation, figure: Figure, literal: Callable[[str], str] = str) -> None:
    "Acc and AAA against the setting: mean ± sd over seeds. `literal` makes a name safe to draw."
    points = [point for line in ablation.lines.values() for point in line]
    values = list({str(value): value for value, _ in points}.values())
    are_numbers = all(type(value) in (int, float) for value in values)
    values.sort(key=None if are_numbers else str)
    places = {str(v): v if are_numbers else n for n, v in enumerate(values)}
    columns = [c for c in ("Acc", "AAA") if any(len(row.by_seed(c)) for _, row in points)]
    figure.set_size_inches(8, 3 + 0.2 * len(ablation.lines))
    methods, handles = [line[0][1].method for line in ablation.lines.values()], []
    for ax, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        for index, line in enumerate(ablation.lines.values()):
            line = sorted(line, key=lambda point: places[str(point[0])])
            x, scores = [places[str(v)] for v, _ in line], [row.by_seed(column) for _, row in line]
            color = method_color(methods[index]) if len({*methods}) == len(methods) else f"C{index}"
            means, sds = [s.mean() for s in scores], np.nan_to_num([s.std() for s in scores])
            style = "osD^v<>"[index % 7] + "-" * are_numbers
            handles.append(ax.errorbar(x, means, sds, fmt=style, color=color, capsize=2))
        if are_numbers and 0 < 10 * values[0] < values[-1]:
            ax.set_xscale("log")
        if len(values) <= 8 or not are_numbers:
            names = [f"{v:g}" if are_numbers else literal(str(v)) for v in values]
            ax.set_xticks(list(places.values()), names)
            ax.minorticks_off()
        ax.set(xlabel=literal(ablation.setting), ylabel=f"{column} (%)")
        ax.margins(x=0.08 if are_numbers else 0.3)
    seeds = sorted({len(row.by_seed("Acc")) for _, row in points})
    count = " to ".join(map(str, sorted({seeds[0], seeds[-1]})))
    spread = "one seed" if seeds == [1] else f"mean ± sd over {count} seeds"
    figure.suptitle(f"{literal(ablation.title)}: {spread}", fontsize="medium")
    labels = [f" {literal(label)}" for label in ablation.lines]
    figure.legend(handles[: len(labels)], labels, loc="outside lower center", ncols=2)
