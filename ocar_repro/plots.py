"""Plots of your own runs, in the style of the book.

The functions take the table from `load_runs`, or some rows of it, and return matplotlib axes. Every
run is a line of its own: nothing is averaged over runs or smoothed. A method has the same colour in
every figure, chosen to suit colour-blind readers. Its runs with other settings get other dashes.
"""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from numpy.typing import ArrayLike

from ocar_repro._errors import UsageError
from ocar_repro._legends import display_name, line_styles, plain_label
from ocar_repro._run.records import read_curve

__all__ = [  # noqa: RUF022 (the reference lists them in this order)
    "use_style",
    "method_color",
    "plot_stability_gap",
    "plot_accuracy",
    "plot_accuracy_matrix",
    "plot_matrices",
]

_PALETTE = sns.color_palette("colorblind").as_hex()
_COLORS = {
    "ocar": _PALETTE[0],
    "er": _PALETTE[1],
    "ocar-ace": _PALETTE[2],
    "er-ace": _PALETTE[4],
    "ocar-plus": "#a50f45",
    "er-plus": "#333333",
    "ocar-auto": "#117733",
    "ranpac": "#332288",
    "patch-ridge": "#999933",
    "ocar-max": "#6a3d9a",
    "er-max": "#8c6d31",
    "er-mkd": "#44aa99",
    "mose": "#882255",
    "er-foof": "#cc6677",
    "er-ewc": "#666666",
}
_STYLE: dict[Any, Any] = {
    **sns.axes_style("ticks"),
    "axes.prop_cycle": cycler(color=_PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "font.sans-serif": ["DejaVu Sans"],
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # TrueType: many venues refuse the default, Type 3
    "ps.fonttype": 42,
}


def use_style() -> None:
    "Matplotlib style: give the book's to all later figures. The plots here use it regardless."
    plt.rcParams.update(_STYLE)


def method_color(method: str) -> str:
    "Colour of `method`, the same in every figure. Unknown names share the rest of the palette."
    spare = [color for color in _PALETTE if color not in _COLORS.values()]
    return _COLORS.get(method.lower(), spare[zlib.crc32(method.lower().encode()) % len(spare)])


def _legend_names(runs: pd.DataFrame) -> list[str]:
    "For each run, its method and the settings in which the runs of that method differ."
    settings = runs.filter(like="config.").drop(
        columns=["config.seed", "config.eval"], errors="ignore"
    )
    settings = settings.rename(columns=lambda name: name.removeprefix("config."))
    texts = settings.map(lambda value: str(value).removesuffix(".0")).where(settings.notna(), "")
    names = []
    for place, method in enumerate(runs["method"]):
        varied = texts[(runs["method"] == method).to_numpy()].nunique() > 1
        own = ", ".join(f"{key}={text}" for key, text in texts.iloc[place][varied].items() if text)
        names.append(display_name(f"{method} ({own})" if own else method))
    return names


def _axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    with plt.rc_context(_STYLE):
        return ax or plt.subplots(figsize=size)[1]


def _plot_curves(
    runs: pd.DataFrame, select: Callable[[pd.DataFrame], pd.DataFrame], label: str, ax: Axes | None
) -> Axes:
    if not isinstance(runs, pd.DataFrame):
        raise TypeError("expected the table that load_runs(folder) returns")
    if runs["benchmark"].nunique() != 1:
        raise UsageError(f"expected runs of one benchmark, found {sorted(set(runs['benchmark']))}")
    curves = [read_curve(Path(path), tasks) for path, tasks in runs[["path", "tasks"]].to_numpy()]
    lines = [select(curve).groupby("batch")["accuracy"].mean() for curve in curves]
    if all(line.empty for line in lines):
        raise UsageError("none of these runs reached that task")
    ax = _axes(ax, (7.5, 3.2))
    handles: dict[str, Line2D] = {}
    names = _legend_names(runs)
    colors = dict(zip(names, map(method_color, runs["method"]), strict=True))
    styles = dict(zip(colors, line_styles(colors.values()), strict=True))
    for name, line in zip(names, lines, strict=True):
        width = 1.5 if len(line) < 500 else 0.7
        dashes = styles[name]["linestyle"]
        (handles[name],) = ax.plot(line, color=colors[name], linewidth=width, linestyle=dashes)
    task_ends = max(curves, key=len).groupby("train_task")["batch"].max()
    for boundary in task_ends.iloc[:-1]:
        ax.axvline(boundary, color="0.85", linewidth=0.8, zorder=0)
    ax.set(
        xlabel="Batch (grey lines: a new task starts)", ylabel=label, ylim=(0, 102), xlim=(0, None)
    )
    columns = min(4, max(1, 70 // (6 + max(map(len, names)))))
    legend = ax.legend(
        handles.values(),
        map(plain_label, handles),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=columns,
        frameon=False,
    )
    plt.setp(legend.get_lines(), linewidth=2)
    return ax


def plot_stability_gap(runs: pd.DataFrame, task: int = 1, ax: Axes | None = None) -> Axes:
    "Stability gap: the validation accuracy of one task over the whole stream."
    label = f"Accuracy on task {task} (%)"
    return _plot_curves(runs, lambda curve: curve[curve["eval_task"] == task], label, ax)


def plot_accuracy(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    "Anytime accuracy: the mean validation accuracy of the tasks so far. AAA is its mean height."
    return _plot_curves(runs, lambda curve: curve, "Accuracy on tasks so far (%)", ax)


def plot_accuracy_matrix(run: "Mapping[str, Any] | pd.Series[Any]", ax: Axes | None = None) -> Axes:
    """Accuracy matrix: the test accuracy on each task after each task.

    `run` is a row of `load_runs`, or what `run` returns.
    """
    rows = [dict(enumerate(row, 1)) for row in run["test_accuracy"]]
    matrix = pd.DataFrame(rows, index=range(1, len(rows) + 1))
    ax = _axes(ax, (4.4, 3.6))
    tick_step = 1 + len(matrix) // 10
    sns.heatmap(
        matrix,
        vmin=0,
        vmax=100,
        cmap="viridis",
        square=True,
        annot=len(matrix) <= 8,
        fmt=".0f",
        cbar_kws={"label": "Test accuracy (%)", "shrink": 0.8},
        xticklabels=tick_step,
        yticklabels=tick_step,
        ax=ax,
    )
    ax.set(
        xlabel="Task evaluated", ylabel="After task", title=plain_label(display_name(run["method"]))
    )
    ax.tick_params(rotation=0)
    return ax


def plot_matrices(matrices: Mapping[str, ArrayLike], shared_scale: bool = False) -> list[Axes]:
    "Heat maps of matrices by their titles, side by side: white at zero, red above and blue below."
    arrays = {title: np.asarray(matrix) for title, matrix in matrices.items()}
    largest = max(np.abs(array).max() for array in arrays.values())
    with plt.rc_context(_STYLE):
        _, axes = plt.subplots(1, len(arrays), figsize=(2.5 * len(arrays), 3.0), squeeze=False)
        for ax, (title, array) in zip(axes[0], arrays.items(), strict=True):
            limit = largest if shared_scale else np.abs(array).max()
            image = ax.imshow(array, cmap="RdBu_r", vmin=-limit, vmax=limit)
            scale: dict[str, Any] = {"location": "bottom", "shrink": 0.7, "format": "%.2g"}
            plt.colorbar(image, ax=ax, ticks=[-limit, 0, limit], **scale)
            ax.set(title=title, xticks=[], yticks=[], frame_on=False)
    return list(axes[0])
