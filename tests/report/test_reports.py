"""Reports over folders that hold other things, and over many settings."""

import csv
import json
import re
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure
from scipy import stats

from ocar_repro._build.config import configure
from ocar_repro._report import figures, report, summary
from ocar_repro._report.ablation import ablations, draw_ablation
from ocar_repro._report.formats import as_csv
from ocar_repro._report.tables import ranking, sections
from ocar_repro.cli import main
from ocar_repro.plots import method_color


@pytest.fixture
def record(request, tmp_path):
    """Writes a real record with some fields changed, and returns its path."""
    real = (request.config.rootpath / "results/runs/cifar100/er/seed0/result.json").read_text()
    made = []

    def make(settings=(), **fields):
        contents = json.loads(real)
        contents["config"] |= dict(settings)
        made.append(tmp_path / f"runs/{len(made):03}/result.json")
        made[-1].parent.mkdir(parents=True)
        made[-1].write_text(json.dumps(contents | fields))
        return made[-1]

    return make


@pytest.mark.parametrize(
    "spoil",
    [
        lambda make: make().write_text('{"loss": 0.3}'),
        lambda make: make().write_text("[1, 2]"),
        lambda make: make().write_text('{"format": 1, "benchm'),
        lambda make: make().write_text("[" * 200_000),
        lambda make: make().write_bytes(b"\xff\x00\x80"),
        lambda make: ((path := make()).unlink(), path.mkdir()),
        lambda make: make(format=99),
        lambda make: make(config=3),
        lambda make: make(data={}),
        lambda make: make(acc="high"),
        lambda make: make(acc=float("inf")),
        lambda make: make(eval="often"),
        lambda make: make(test_accuracy=None),
    ],
)
def test_a_foreign_or_damaged_record_is_named_and_left_out(spoil, record, tmp_path):
    spoil(record)
    named = pytest.warns(UserWarning, match=r"left out of the report: .*000.result\.json")
    with named, pytest.raises(FileNotFoundError, match="no finished run"):
        summary.summarise(tmp_path)
    ours = record()
    with pytest.warns(UserWarning, match=r"000.result\.json"):
        ((row,),) = (table.rows for table in summary.summarise(tmp_path))
    assert [r["path"] for r in row.records] == [str(ours.parent)]


def test_the_command_warns_and_reports(record, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_MOST_FIGURES", 0)
    record(), (foreign := record()).write_text("{}")
    assert main(["report", str(tmp_path)]) == 0
    said = capsys.readouterr()
    assert str(foreign) in said.err and "31.3" in said.out


def test_rows_that_differ_have_different_labels(record, tmp_path):
    record(), record({"method_code": "abc"}), record({"passes": 1})
    labels = [row.label for row in summary.summarise(tmp_path)[0].rows]
    assert labels == ["er (passes=1)", "er (passes=3)", "er (passes=3, method_code=abc)"]


def test_other_initial_weights_on_one_seed_are_another_row(record, tmp_path):
    record(first_weights="a"), record(first_weights="b", seed=1)
    assert [row.label for row in summary.summarise(tmp_path)[0].rows] == ["er"]
    record(first_weights="b", acc=50)
    rows = {row.label: len(row.by_seed("Acc")) for row in summary.summarise(tmp_path)[0].rows}
    assert rows == {"er (first_weights=a)": 1, "er (first_weights=b)": 2}


def test_a_long_table_is_whole_and_its_best_rows_are_drawn(record, tmp_path):
    for index in range(50):
        record({"lr": index + 1}, acc=index)
    (table,) = summary.summarise(tmp_path)
    rows = csv.DictReader(as_csv([table], "er (lr=1)").splitlines())
    paired = {row["method"]: float(row["paired"]) for row in rows if row["metric"] == "Acc"}
    assert paired == {f"er (lr={index + 1})": index for index in range(50)}
    figures.draw_metrics(table, figure := Figure())
    drawn = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert drawn == [f"ER (lr={lr})" for lr in range(50, 10, -1)]
    assert "40 of 50 rows" in figure.get_suptitle()
    figures.draw_tasks(table, figure := Figure())
    lines = figure.axes[0].lines
    assert {line.get_color() for line in lines} == {method_color("er")}
    assert len({(line.get_linestyle(), line.get_marker()) for line in lines}) == 20


def test_the_longest_tables_are_drawn_and_no_earlier_figure_stays(record, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_FIGURES", 1)
    record({"memory_size": 1}), record({"memory_size": 2}), record({"memory_size": 2, "lr": 1})
    (out := tmp_path / "out").mkdir()
    (out / "table7-tasks.png").touch(), (out / "table of mine.png").touch()
    assert "1 longest of the 2 tables" in report.write_report(tmp_path, out)
    drawn = sorted(path.stem for path in out.glob("*.png"))
    of_the_table = ["table2-costs", "table2-gap", "table2-metrics", "table2-tasks"]
    assert drawn == ["ablation1-lr", "table of mine", *of_the_table]


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_latex_prints_every_row_of_long_and_many_tables(record, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_FIGURES", 0)
    for index in range(1, 71):
        record({"lr": index}), record({"memory_size": index})
    report.write_report(tmp_path / "runs", tmp_path)
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + r"\input{report}\end{document}")

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, encoding="utf-8", errors="replace")

    assert "too large" not in output("pdflatex", "-interaction=nonstopmode", "paper.tex")
    printed = output("pdftotext", "-raw", "paper.pdf", "-")
    for key in ("lr", "size"):
        assert set(map(int, re.findall(rf"{key}=(\d+)", printed))) == set(range(1, 71))


def test_too_many_runs_are_refused(record, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "MOST_RUNS", 1)
    record(), record()
    with pytest.raises(ValueError, match="over 1 runs"):
        summary.summarise(tmp_path)


def test_a_report_shows_differing_settings_and_what_each_row_cost(record, tmp_path):
    record(train_seconds=100.0, train_cpu_seconds=90.0, kept_mb=10.0)
    own = {"method": "mine.py:greedy", "method_code": "0", "passes": 9}
    record(own, method=own["method"], train_seconds=300.0, train_cpu_seconds=290.0, kept_mb=70.0)
    record({"method": "scr", "replay_size": 118}, method="scr")
    report.write_report(tmp_path / "runs", out := tmp_path / "out")
    lines = (out / "report.md").read_text(encoding="utf-8").split("\n\n")
    means, ranked = (
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        for table in lines
        if table.startswith("| Method") and "passes |" in table.splitlines()[0]
    )
    assert means[0][-5:] == [
        "Training (s)",
        "Processor (s)",
        "Kept (MB)",
        r"replay\_size",
        "passes",
    ]
    rows = {row[0]: row[-5:] for row in means}
    assert rows["er"] == ["100.0", "90.0", "10.0", "10", "3"]
    assert rows["mine.py:greedy (passes=9)"] == ["300.0", "290.0", "70.0", "10", "9"]
    assert [row[-2:] for row in ranked if row[:2] == ["scr", "published"]] == [["118", "3"]]
    assert "passes=9" in (out / "report.csv").read_text(encoding="utf-8")
    figures.draw_costs(summary.summarise(tmp_path / "runs")[0], figure := Figure())
    assert figure.axes[2].lines[-1].get_xdata()[0] == 70 and (out / "table1-costs.png").exists()


def test_every_method_can_be_told_apart_and_no_panel_of_costs_is_empty(request):
    (table,) = summary.summarise(request.config.rootpath / "results/runs/cifar100")
    figures.draw_costs(table, figure := Figure())
    for ax in figure.axes:
        styles = {(line.get_color(), line.get_marker()) for line in ax.lines}
        assert len(styles) == min(len(table.rows), figures._MOST_CURVES)
        assert any(line.get_xdata()[0] > 0 for line in ax.lines)


def test_our_records_are_ranked_with_the_replay_size_that_they_had(request):
    (table,) = summary.summarise(request.config.rootpath / "results/runs/cifar100")
    sizes = {row.label: str(row.records[0]["config"]["replay_size"]) for row in table.rows}
    table.rows[0].records[0]["config"]["method_code"] = "mine"  # which asks for the ranking
    header, *lines = ranking(table)[0][1]
    ours = {line[0]: line[header.index("replay_size")] for line in lines if line[1] == "ocar_repro"}
    assert ours == {label.removesuffix(" (refresh_every=1)"): size for label, size in sizes.items()}


def test_a_shipped_row_keeps_the_settings_that_are_not_its_defaults():
    settings = {row.label: row.records[0]["config"] for row in summary.recorded("cifar100")}
    assert (settings["ocar"], settings["ocar (refresh_every=5)"]) == ({}, {"refresh_every": "5"})


def test_the_later_papers_protocol_has_their_published_row(record, tmp_path):
    rules = configure("cifar100-wide", "er").flat()
    record(rules, benchmark="cifar100-wide", tasks=10)
    (table,) = summary.summarise(tmp_path)
    assert table.title == "cifar100-wide, 10 of 10 tasks"
    assert ranking(table)[0][1][1][:4] == ["mose", "published", "15", "47.0 ± 0.6"]


def test_a_row_holds_all_schedules_and_a_table_one_buffer_size(record, tmp_path):
    record({"lr": 0.2}, eval="every")
    record({"lr": 0.2}, eval="sparse", seed=1)
    record({"lr": 0.01})
    record({"memory_size": 5})
    usual, small = summary.summarise(tmp_path)
    assert [row.label for row in usual.rows] == ["er (lr=0.01)", "er (lr=0.2)"]
    seeds = {column: sorted(usual.rows[1].by_seed(column).index) for column in summary.COLUMNS}
    assert (seeds["Acc"], seeds["WC-Acc"], seeds["WC-Acc ≤, sparse"]) == ([0, 1], [0], [1])
    assert small.title == f"{usual.title}, memory_size=5"


def test_paired_differences_take_only_the_shared_seeds(record, tmp_path):
    for seed, aaa in enumerate([30, 40, 90]):
        record(seed=seed, aaa=aaa)
    for seed, aaa in enumerate([31, 43]):
        record({"method": "mine"}, method="mine", seed=seed, aaa=aaa)
    _, paired = sections(summary.summarise(tmp_path)[0])
    cells = dict(zip(*paired.lines, strict=True))
    assert (cells["Seeds"], cells["AAA"]) == ("2", "+2.0 ± 1.4")


def test_an_ablation_of_the_buffer_size_is_one_line_across_tables(record, tmp_path):
    for size, acc in [(100, 30), (4, 10), (20, 20)]:
        record({"memory_size": size}, acc=acc)
    tables = summary.summarise(tmp_path)
    (found,) = ablations(tables)
    assert len(tables) == 3
    assert found.setting == "memory_size" and len(found.lines["er"]) == 3
    draw_ablation(found, figure := Figure())
    ax = figure.axes[0]
    assert ax.lines[0].get_xydata().tolist() == [[4, 10], [20, 20], [100, 30]]
    assert ax.get_xscale() == "log"


def test_a_report_is_fit_for_a_paper(record, tmp_path):
    ours, theirs = [35, 36, 41], [30, 33, 34]
    for seed in range(3):
        record(seed=seed, acc=theirs[seed], aaa=50)
        record({"method": "derpp"}, method="derpp", seed=seed, acc=ours[seed], aaa=40)
    report.write_report(tmp_path / "runs", out := tmp_path / "out")
    markdown, latex = ((out / f"report.{kind}").read_text("utf-8") for kind in ("md", "tex"))
    assert "| er | 3 | 32.3 ± 2.1 | **50.0 ± 0.0** |" in markdown
    assert r"DER++ (lr=0.059873) & 3 & \textbf{37.3 $\pm$ 3.2} & 40.0 $\pm$ 0.0 &" in latex
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert f"95% interval |  | {low:+.1f} to {high:+.1f} |" in markdown
    lines = csv.DictReader((out / "report.csv").read_text("utf-8-sig").splitlines())
    (acc,) = (line for line in lines if "derpp" in line["method"] and line["metric"] == "Acc")
    assert (float(acc["paired_low"]), float(acc["paired_high"])) == pytest.approx((low, high))
    pdfs = [path.read_bytes() for path in out.glob("*.pdf")]
    assert pdfs and not any(b"/Type3" in pdf for pdf in pdfs)


def test_the_stability_gap_is_the_mean_over_seeds_whatever_their_schedules(record, tmp_path):
    for seed, (schedule, scores) in enumerate(
        [("every", {1: 80, 2: 20, 3: 60}), ("sparse", {1: 60, 3: 20}), ("tasks", {3: 0})]
    ):
        rows = [f"{batch},1,1,{accuracy}\n" for batch, accuracy in scores.items()]
        curve = record(seed=seed, eval=schedule, tasks=1).with_name("curve.csv")
        curve.write_text("".join(["batch,train_task,eval_task,accuracy\n", *rows]))
    figures.draw_gap(summary.summarise(tmp_path)[0], figure := Figure())
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 70], [2, 30], [3, 40]]
    assert figure.legends[0].get_texts()[0].get_text() == " ER, 2 seeds"
