"""The cells of a report's tables, and names that each format could take for markup."""

import csv
import json
import shutil
import subprocess

import mistune
import pytest
from bs4 import BeautifulSoup

from ocar_repro._report import report, summary
from ocar_repro._report.latex import as_latex
from ocar_repro._report.tables import Section
from ocar_repro.cli import main


@pytest.fixture
def records(request, tmp_path):
    """Copies of a real record, with some fields changed."""
    source = request.config.rootpath / "results/runs/cifar100/er/seed0"

    def make(config=(), **fields):
        folder = shutil.copytree(source, tmp_path / str(len(list(tmp_path.iterdir()))))
        record = json.loads((folder / "result.json").read_text()) | fields
        record["config"] |= {key: record[key] for key in ("method", "seed", "eval")} | dict(config)
        (folder / "result.json").write_text(json.dumps(record))

    return make


def test_a_report_by_hand(records, tmp_path):
    records(seed=0, acc=28, aaa=30, wc_acc=10, probed_acc=None)
    records(seed=0, acc=28, aaa=31, wc_acc=14, probed_acc=None, eval="sparse")
    records(seed=1, acc=30, aaa=34, wc_acc=16, probed_acc=None, eval="sparse")
    (table,) = summary.summarise(tmp_path)
    assert report.sections(table)[0][1] == [
        ["Method", "Seeds", "Acc", "AAA", "WC-Acc", "WC-Acc ≤, sparse"],
        ["er", "2", "29.0 ± 1.4", "32.0 ± 2.8", "10.0 (n=1)", "15.0 ± 1.4"],
        ["  published", "5", "28.2 ± 1.2", "36.6 ± 2.0", "12.5 ± 0.6", ""],
        ["  difference", "", "+0.8", "-4.6", "-2.5", ""],
    ]


def test_runs_that_trained_differently_stay_apart(records, tmp_path):
    records()
    records(seed=1, config={"passes": 1})
    records(seed=2, config={"memory_size": 500})
    records(seed=3, tasks=3)
    records(seed=4, data={"sha256": "0" * 64, "subset": "half"})
    tables = summary.summarise(tmp_path)
    assert [[len(row.records) for row in table.rows] for table in tables] == [[1, 1], [1], [1], [1]]
    assert [bool(table.paper("er")) for table in tables] == [True, False, False, False]


def test_names_stay_text_in_every_format(records, tmp_path):
    name = r"=_my_ 5% a&b|c $x^$ <i>*\e"
    records(method=name)
    records(method="_hidden")
    assert main(["report", str(tmp_path)]) == 0
    text = {
        s: (tmp_path / f"report/report.{s}").read_text("utf-8-sig") for s in ("md", "tex", "csv")
    }
    cells = BeautifulSoup(mistune.html(text["md"]), "html.parser").find_all("td")
    assert cells[0].text == name
    assert next(csv.DictReader(text["csv"].splitlines()))["method"] == f"'{name}"
    assert r"=\_my\_ 5\% a\&b\textbar{}c \$x\textasciicircum \$" in text["tex"]
    assert len(list(tmp_path.glob("report/table1-*.p??"))) == 8


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_the_latex_report_compiles_fits_the_page_and_keeps_names(records, tmp_path):
    names = ["5%a&b|c$x$#{}<i>\\e", "[first]", "*star", "a--b---c", "'a'\"b\"!`", "αλτΓ"]
    for name in ["er", "x_y~z^", *names]:
        records(method=name)
    records(method="a-method-whose-long-name-widens-the-table", eval="sparse")
    assert main(["report", str(tmp_path)]) == 0
    folder = tmp_path / "report"
    preamble = (folder / "report.tex").read_text("utf-8").splitlines()[0].removeprefix("% Needs")
    body = r"\begin{document}\input{report}\end{document}"
    (folder / "paper.tex").write_text(r"\documentclass{article}" + preamble + body)

    def output(*command):
        return subprocess.check_output(command, cwd=folder, encoding="utf-8", errors="replace")

    assert "Overfull" not in output("pdflatex", "-interaction=nonstopmode", "paper.tex")
    printed = output("pdftotext", "-raw", "paper.pdf", "-").replace(" ", "")
    assert [name for name in names if name not in printed] == []


def test_a_report_needs_runs(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1 and "no finished run" in capsys.readouterr().err


def test_latex_escapes_the_caption_the_header_and_the_cells():
    lines = [["Method", "a_b ≤"], ["[α--b]", "-1.0 ± 0.5"], ["  published", ""]]
    assert as_latex(Section("50% of <x>", lines)).splitlines()[2:] == [
        r"\caption{50\% of \textless{}x\textgreater{}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Method & a\_b $\leq$ \\",
        r"\midrule",
        r"{[}$\alpha$-{}-b] & $-$1.0 $\pm$ 0.5 \\",
        r"\quad published &  \\",
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def test_a_long_latex_table_is_split_between_methods():
    body = [[name, "1"] for n in range(30) for name in (f"m{n}", "  published", "  difference")]
    pages = as_latex(Section("Long", [["Method", "Acc"], *body])).split(r"\clearpage")
    assert [page.count("& 1") for page in pages] == [36, 36, 18]
    for number, page in enumerate(pages, 1):
        assert f"Long ({number} of 3)" in page and "\\midrule\nm" in page
