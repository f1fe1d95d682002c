"""Reports."""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ocar_repro._build.settings import choose
from ocar_repro._files import as_cell, replacing
from ocar_repro._report.ablation import ablations, draw_ablation
from ocar_repro._report.summary import (
    COLUMNS,
    COSTS,
    MEASURES,
    TRANSFER,
    Record,
    Row,
    Table,
    published,
    recorded,
    summarise,
    unequal_terms,
)
from ocar_repro.plots import method_color, use_style

Section = tuple[str, list[list[str]]]  # a heading, and cells with a header line


def _cell(values: "pd.Series[float]", seeds: int, sign: str = "") -> str:
    if values.empty:
        return ""
    spread = f" ± {values.std():.1f}" if len(values) > 1 else ""
    return f"{values.mean():{sign}.1f}{spread}" + (
        f" (n={len(values)})" if len(values) != seeds else ""
    )


def _columns(table: Table, among: Iterable[str] = COLUMNS) -> list[str]:
    return [column for column in among if any(len(row.by_seed(column)) for row in table.rows)]


def _means(table: Table, with_terms: bool) -> Section:
    columns = _columns(table, COLUMNS | COSTS if with_terms else COLUMNS)
    terms = unequal_terms(table.benchmark, table.rows) if with_terms else {}
    lines, blank = [["Method", "Seeds", *columns, *terms]], [""] * len(terms)
    last = {row.method: row for row in table.rows}  # the published row stands once for a method
    for index, row in enumerate(table.rows):
        ours, seeds = {c: row.by_seed(c) for c in columns}, len(row.by_seed("Acc"))
        given = [values[index] for values in terms.values()]
        lines.append([row.label, str(seeds), *(_cell(ours[c], seeds) for c in columns), *given])
        if paper := table.paper(row.method):
            stated = {c: f"{mean:.1f} ± {sd:.1f}" for c, (mean, sd) in paper.items()}
            shared = [c for c in columns if c in paper and len(ours[c])]
            gaps = {c: f"{ours[c].mean() - paper[c][0]:+.1f}" for c in shared}
            if row is last[row.method]:
                count = table.published_seeds(row.method)
                lines.append(["  published", count, *(stated.get(c, "") for c in columns), *blank])
            lines.append(["  difference", "", *(gaps.get(c, "") for c in columns), *blank])
    return table.title, lines


def _differences(row: Row, base: Row, column: str) -> "pd.Series[float]":
    return (row.by_seed(column) - base.by_seed(column)).dropna()


def _base(table: Table, baseline: str) -> Row | None:
    named = [row for row in table.rows if row.label == baseline]
    return next(iter(named + [row for row in table.rows if row.method == baseline]), None)


def _paired(table: Table, baseline: str) -> list[Section]:
    base, columns = _base(table, baseline) or table.rows[0], _columns(table)
    lines = [["Method", "Seeds", *columns]]
    for row in table.rows:
        if row is not base and (seeds := len(_differences(row, base, "Acc"))):
            cells = [_cell(_differences(row, base, column), seeds, "+") for column in columns]
            lines.append([row.label, str(seeds), *cells])
    return [(f"Paired differences from {base.label}, on shared seeds", lines)] if lines[1:] else []


def sections(table: Table, baseline: str = "er", with_terms: bool = False) -> list[Section]:
    "The means and the paired differences. `with_terms` adds what each row was given, and cost."
    return [_means(table, with_terms), *_paired(table, baseline)]


def _transfer(table: Table) -> list[Section]:
    lines = [
        [row.label, str(seeds), *(_cell(row.by_seed(column), seeds) for column in TRANSFER)]
        for row in table.rows
        if (seeds := len(row.by_seed("Forgetting")))
    ]
    heading = "What the last task left of the earlier ones, in points"
    return [(heading, [["Method", "Seeds", *TRANSFER], *lines])] if lines else []


def in_context(table: Table) -> list[Section]:
    "A user's own methods among the published rows and our records, from the highest Acc down."
    paper = list(published(table.benchmark).index) if table.is_the_paper_s else []
    has_own = any("method_code" in row.records[0]["config"] for row in table.rows)
    if not (paper and (has_own or table.benchmark == "cifar100-wide")):
        return []
    columns, ranked = ["Acc", "AAA", "WC-Acc", "Probed Acc"], []
    for source, rows in [("your runs", table.rows), ("ocar_repro", recorded(table.benchmark))]:
        for row in rows:
            seeds = len(acc := row.by_seed("Acc"))
            cells = [_cell(row.by_seed(column), seeds) for column in columns]
            ranked.append((acc.mean(), row, [source, str(seeds), *cells]))
    for method in paper:
        stated, count = table.paper(method), table.published_seeds(method)
        cells = ["{:.1f} ± {:.1f}".format(*stated[c]) if c in stated else "" for c in columns]
        ranked.append((stated["Acc"][0], Row(method, method, []), ["published", count, *cells]))
    ranked.sort(key=lambda entry: -entry[0])
    terms = unequal_terms(table.benchmark, [row for _, row, _ in ranked])
    lines = [
        [row.label, *cells, *(values[index] for values in terms.values())]
        for index, (_, row, cells) in enumerate(ranked)
    ]
    heading = "Your methods among the published rows and the records of ocar_repro"
    return [(heading, [["Method", "Source", "Seeds", *columns, *terms], *lines])]


def not_run(table: Table) -> str:
    "The published rows that `table` lacks, with the command that runs them."
    present = {row.method for row in table.rows}
    listed = published(table.benchmark).index if table.is_the_paper_s else ()
    if not (absent := [method for method in listed if method not in present]):
        return ""
    return (
        f"ocar sweep --benchmark {table.benchmark} --methods {','.join(absent)} --seeds 0 --out DIR"
    )


def as_text(section: Section) -> str:
    heading, lines = section
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([heading, *padded])


def as_markdown(section: Section) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]<>|&$~^@#])", r"\\\1", text.replace("\n", " "))
        return re.sub("^  ", "&nbsp;&nbsp;", text)

    heading, lines = section
    rows = ["| " + " | ".join(map(escape, line)) + " |" for line in lines]
    rows.insert(1, "|:--" + "|--:" * (len(lines[0]) - 1) + "|")
    return "\n".join([f"**{escape(heading)}**", "", *rows])


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # at the start of a line, [ and * would be read as options of \\
    "*": "{*}",
    '"': r'\texttt{"}',
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "\n": " ",
}
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":  # pdfLaTeX knows them only by name
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _LATEX[_letter] = f"$\\{_name.title() if _letter.isupper() else _name.lower()}$"

_LINES_ON_A_PAGE = 36
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def as_latex(section: Section) -> str:
    def escape(text: str) -> str:
        text = re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
        return re.sub("^  ", r"\\quad ", re.sub(r"^-(?=\d)", "$-$", text))

    heading, lines = section
    if len(lines) > _LINES_ON_A_PAGE + 1:  # a table cannot break across pages
        pages: list[list[list[str]]] = [[]]
        for line in lines[1:]:
            if len(pages[-1]) >= _LINES_ON_A_PAGE - 2 and not line[0].startswith("  "):
                pages.append([])
            pages[-1].append(line)
        if len(pages) > 1:
            parts = (
                as_latex((f"{heading} ({number} of {len(pages)})", [lines[0], *page]))
                for number, page in enumerate(pages, 1)
            )
            return "\n\\clearpage\n".join(parts)
    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in lines)
    start = [r"\begin{table}", r"\centering", rf"\caption{{{escape(heading)}}}"]
    start += [_SHRINK_TO_FIT, rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}", r"\toprule"]
    end = [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join([*start, header, r"\midrule", *body, *end])


def as_csv(tables: Sequence[Table], baseline: str) -> str:
    "A line for each row and metric, with the numbers unrounded."

    lines = []
    for table in tables:
        base = _base(table, baseline) or table.rows[0]
        cells = [(row, column) for row in table.rows for column in MEASURES]
        terms = unequal_terms(table.benchmark, table.rows)
        given = {
            row.label: " ".join(f"{name}={values[index]}" for name, values in terms.items())
            for index, row in enumerate(table.rows)
        }
        for row, column in (cell for cell in cells if len(cell[0].by_seed(cell[1]))):
            values, paired = row.by_seed(column), _differences(row, base, column)
            mean, sd = table.paper(row.method).get(column, (np.nan, np.nan))
            line: Record = {
                "table": as_cell(table.title),
                "method": as_cell(row.label),
                "metric": column,
            }
            numbers = {"seeds": len(values), "mean": values.mean(), "sd": values.std()}
            numbers |= {"published": mean, "published_sd": sd, "difference": values.mean() - mean}
            pairs = {
                "paired_seeds": len(paired),
                "paired": paired.mean(),
                "paired_sd": paired.std(),
            }
            line = line | numbers | {"baseline": as_cell(base.label)} | pairs
            lines.append(line | {"unequal_terms": given[row.label]})
    return pd.DataFrame(lines).to_csv(index=False, lineterminator="\n")


_MOST_ROWS, _MOST_CURVES, _MOST_FIGURES = 40, 20, 20


def _literal(name: str, width: int = 45) -> str:
    "`name` on at most three lines, and not as mathematics."
    return textwrap.fill(name, width, max_lines=3, placeholder=" …").replace("$", r"\$")


def _best(table: Table, most: int) -> Table:
    if len(table.rows) <= most:
        return table
    rows = sorted(table.rows, key=lambda row: -row.by_seed("Acc").mean())[:most]
    title = f"{table.title}: the {most} of {len(table.rows)} rows with the highest Acc"
    return replace(table, title=title, rows=rows)


def draw_metrics(table: Table, figure: Figure) -> None:
    "A panel for each metric: our mean ± sd, and the published one where it compares."
    table = _best(table, _MOST_ROWS)
    columns, labels = _columns(table), [_literal(row.label) for row in table.rows]
    margin = max(1.5, 0.085 * max(len(line) for text in labels for line in text.split("\n")))
    step = 0.27 + 0.14 * max(label.count("\n") for label in labels)
    figure.set_size_inches(max(5, margin + 1.5 * len(columns)), 1.3 + step * len(labels))
    axes = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for ax, column in zip(axes, columns, strict=True):
        for y, row in enumerate(table.rows):
            values, color = row.by_seed(column), method_color(row.method)
            ax.errorbar(values.mean(), y, xerr=np.nan_to_num(values.std()), fmt="o", color=color)
            if paper := table.paper(row.method).get(column):
                ax.errorbar(paper[0], y + 0.3, xerr=paper[1], fmt="d", color="0.55", markersize=4)
        ax.set(xlabel=f"{column} (%)", ylim=(len(table.rows) - 0.3, -0.5))
        ax.grid(axis="y", color="0.92")
        ax.margins(x=0.15)
    axes[0].set_yticks(range(len(table.rows)), labels)
    has_published = table.is_the_paper_s and len(published(table.benchmark))
    key = "; diamonds are published" if has_published else ""
    figure.suptitle(_literal(table.title, 1000) + key, fontsize="medium", wrap=True)


def draw_tasks(table: Table, figure: Figure) -> None:
    "The mean test accuracy of the tasks so far, after each task: mean ± sd over seeds."
    table = _best(table, _MOST_CURVES)
    # A label that starts with an underscore would be dropped.
    labels = [f" {_literal(row.label)}" for row in table.rows]
    text = "\n".join(labels).split("\n")
    width = max(7.5, 6 + 0.085 * max(map(len, text)))
    figure.set_size_inches(width, max(3.2, 0.8 + 0.22 * len(text)))
    counts, alpha = Counter(row.method for row in table.rows), min(0.15, 0.5 / len(table.rows))
    ax, lines = figure.subplots(), []
    for index, row in enumerate(table.rows):
        seeds = {record["seed"]: record["test_accuracy"] for record in row.records}
        means = pd.DataFrame([[np.mean(t) if t else np.nan for t in m] for m in seeds.values()])
        tasks, mean, sd = np.arange(means.shape[1]) + 1, means.mean(), means.std()
        color = method_color(row.method) if max(counts.values()) == 1 else f"C{index % 10}"
        marker = "osD^v<>"[index % 7]
        lines += ax.plot(tasks, mean, marker=marker, markersize=4, color=color)
        ax.fill_between(tasks, mean - sd, mean + sd, color=color, alpha=alpha, linewidth=0)
    ax.set(xlabel="After task", ylabel="Test accuracy so far (%)", title=_literal(table.title, 60))
    ax.locator_params(axis="x", integer=True)
    figure.legend(lines, labels, loc="outside right upper")


def draw_costs(table: Table, figure: Figure) -> None:
    "Acc against the training time, and against the bytes that a learner keeps."
    table = _best(table, _MOST_CURVES)
    labels = [f" {_literal(row.label)}" for row in table.rows]
    text = "\n".join(labels).split("\n")
    figure.set_size_inches(7 + 0.085 * max(map(len, text)), max(3.2, 0.8 + 0.22 * len(text)))
    costs = _columns(table, COSTS) or list(COSTS)
    colors = [method_color(row.method) for row in table.rows]
    (axes,) = figure.subplots(1, len(costs), sharey=True, squeeze=False)
    for ax, cost in zip(axes, costs, strict=True):
        for index, (row, color) in enumerate(zip(table.rows, colors, strict=True)):
            marker = "osD^v<>"[colors[:index].count(color) % 7]  # tells rows of one colour apart
            ax.plot(row.by_seed(cost).mean(), row.by_seed("Acc").mean(), marker, color=color)
        ax.set(xlabel=cost)
        ax.update_datalim([(0, table.rows[0].by_seed("Acc").mean())])
        ax.margins(0.1)
        ax.set_xlim(left=0)
    axes[0].set(ylabel="Acc (%)", title=_literal(table.title, 40))
    figure.legend(axes[0].lines, labels, loc="outside right upper")


_PACKAGES = r"% Needs \usepackage{booktabs,graphicx}"
_LEGEND = "Percent: the mean over tasks, then mean ± sd over seeds. (n=…) marks fewer seeds."


def _times_differ(table: Table) -> bool:
    "Whether the runs of `table` had different machines, or shared a card differently."
    records = [record for row in table.rows for record in row.records]
    return len({repr([r.get("hardware"), r.get("engine", {}).get("fleet")]) for r in records}) > 1


def _latex_report(parts: Sequence[Section]) -> str:
    "LaTeX gives up when too many tables wait for a place, so we end a page now and then."
    groups = ("\n\n".join(map(as_latex, parts[n : n + 12])) for n in range(0, len(parts), 12))
    return f"{_PACKAGES}\n\n" + "\n\\clearpage\n".join(groups) + "\n"


def write_report(folder: Path, out: Path, baseline: str | None = None) -> str:
    "Write every format to `out`, and return the text."
    tables = summarise(folder)
    names = {name: None for t in tables for row in t.rows for name in (row.method, row.label)}
    baseline = choose("baseline", baseline, names) if baseline else "er"
    parts = [
        section
        for t in tables
        for section in (*sections(t, baseline, with_terms=True), *_transfer(t), *in_context(t))
    ]
    notes = [_LEGEND, *(f"Not run: `{command}`" for table in tables if (command := not_run(table)))]
    if any(map(_times_differ, tables)):
        notes.append("Some runs had other hardware or threads, so their times do not compare.")
    largest = sorted(range(len(tables)), key=lambda n: -len(tables[n].rows))[:_MOST_FIGURES]
    if len(largest) < len(tables):
        notes.append(f"Only the {len(largest)} longest of the {len(tables)} tables are drawn.")
    contents = {
        "report.md": "\n\n".join([*map(as_markdown, parts), *notes]) + "\n",
        "report.tex": _latex_report(parts),
        "report.csv": "\ufeff" + as_csv(tables, baseline),  # the mark tells Excel that it is UTF-8
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        with replacing(out / name) as file:
            file.write(text.encode())
    for earlier in out.iterdir():  # whose number may now be another table's
        if re.fullmatch(
            r"(table\d+-(metrics|tasks|costs)|ablation\d+-\w+)\.(png|pdf)", earlier.name
        ):
            earlier.unlink()
    drawings: dict[str, Callable[[Figure], None]] = {
        f"table{index + 1}-{name}": partial(draw, tables[index])
        for index in largest
        for name, draw in [("metrics", draw_metrics), ("tasks", draw_tasks), ("costs", draw_costs)]
    }
    for number, ablation in enumerate(islice(ablations(tables), _MOST_FIGURES), 1):
        name = re.sub(r"\W", "_", ablation.setting)[:60]
        drawings[f"ablation{number}-{name}"] = partial(draw_ablation, ablation, literal=_literal)
    with plt.rc_context():
        use_style()
        for name, drawing in drawings.items():
            drawing(figure := Figure())
            for suffix in ("png", "pdf"):
                with replacing(out / f"{name}.{suffix}") as file:
                    figure.savefig(file, format=suffix, dpi=150)
    return "\n\n".join([*map(as_text, parts), "\n".join(notes)])
