"""The files of a report: its tables as Markdown, LaTeX and CSV, and its figures as PNG and PDF."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from ocar_repro._build.settings import choose
from ocar_repro._files import replacing
from ocar_repro._report.ablation import ablations, draw_ablation
from ocar_repro._report.figures import draw_costs, draw_gap, draw_metrics, draw_tasks
from ocar_repro._report.formats import as_csv, as_markdown, as_text
from ocar_repro._report.latex import latex_report
from ocar_repro._report.summary import Table, summarise
from ocar_repro._report.tables import Section, forgetting, not_run, ranking, sections
from ocar_repro.plots import use_style

_MOST_FIGURES = 20  # of each kind
_FIGURE_FILE = re.compile(r"(table\d+-(metrics|tasks|gap|costs)|ablation\d+-\w+)\.(png|pdf)")
_LEGEND = "Percent: the mean over tasks, then mean ± sd over seeds. (n=…) marks fewer seeds."


def _hardware_differs(table: Table) -> bool:
    "Whether the runs of `table` had different machines, or shared a GPU differently."
    records = [record for row in table.rows for record in row.records]
    return len({repr([r.get("hardware"), r.get("engine", {}).get("fleet")]) for r in records}) > 1


def _notes(tables: Sequence[Table]) -> list[str]:
    notes = [_LEGEND]
    notes += [f"Not run: `{command}`" for command in map(not_run, tables) if command]
    if any(map(_hardware_differs, tables)):
        notes.append("Some runs had other hardware or threads, so their times do not compare.")
    if len(tables) > _MOST_FIGURES:
        notes.append(f"Only the {_MOST_FIGURES} longest of the {len(tables)} tables are drawn.")
    return notes


def _drawings(tables: Sequence[Table]) -> dict[str, Callable[[Figure], None]]:
    "For each figure, the stem of its files and a function that draws it."
    drawings: dict[str, Callable[[Figure], None]] = {}
    longest_first = sorted(enumerate(tables, 1), key=lambda numbered: -len(numbered[1].rows))
    for number, table in longest_first[:_MOST_FIGURES]:
        drawings[f"table{number}-metrics"] = partial(draw_metrics, table)
        drawings[f"table{number}-tasks"] = partial(draw_tasks, table)
        if table.filled_columns(["AAA"]):
            drawings[f"table{number}-gap"] = partial(draw_gap, table)
        drawings[f"table{number}-costs"] = partial(draw_costs, table)
    for number, ablation in enumerate(islice(ablations(tables), _MOST_FIGURES), 1):
        setting = re.sub(r"\W", "_", ablation.setting)[:60]
        drawings[f"ablation{number}-{setting}"] = partial(draw_ablation, ablation)
    return drawings


def _write_figures(tables: Sequence[Table], out: Path) -> None:
    for earlier in out.iterdir():
        if _FIGURE_FILE.fullmatch(earlier.name):  # its number may now be another table's
            earlier.unlink()
    with plt.rc_context():
        use_style()
        for stem, draw in _drawings(tables).items():
            figure = Figure()
            draw(figure)
            for suffix in ("png", "pdf"):
                with replacing(out / f"{stem}.{suffix}") as file:
                    figure.savefig(file, format=suffix, dpi=150)


def write_report(folder: Path, out: Path, baseline: str | None = None) -> str:
    """Report on the runs in or below `folder`: write every format to `out`, and return the text.

    `baseline` is the method or row from which paired differences are taken, by default "er".
    """
    tables = summarise(folder)
    names = [name for table in tables for row in table.rows for name in (row.method, row.label)]
    baseline = choose("baseline", baseline, dict.fromkeys(names)) if baseline else "er"
    shown: list[Section] = []
    for table in tables:
        shown += sections(table, baseline, detailed=True)
        shown += forgetting(table)
        shown += ranking(table)
    notes = _notes(tables)
    contents = {
        "report.md": "\n\n".join([*map(as_markdown, shown), *notes]) + "\n",
        "report.tex": latex_report(shown),
        "report.csv": "\ufeff" + as_csv(tables, baseline),  # the mark tells Excel that it is UTF-8
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        with replacing(out / name) as file:
            file.write(text.encode())
    _write_figures(tables, out)
    return "\n\n".join([*map(as_text, shown), "\n".join(notes)])


def report(
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
) -> Path:
    """Print the tables of the runs in or below `folder`, and write them with their figures.

    Returns the folder that holds `report.md`, `report.tex`, `report.csv` and the figures.

    Args:
        out: That folder. By default `report`, within `folder`.
        baseline: The method or row from which paired differences are taken. By default "er".
    """
    runs = Path(folder).expanduser()
    place = Path(out).expanduser() if out else runs / "report"
    print(write_report(runs, place, baseline))
    return place
