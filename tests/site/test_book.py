"""The rules that let each chapter of the book be read and run alone."""

import ast
import json
import re
from importlib.resources import files
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import ocar_repro.fisher
from ocar_repro._nn.networks import slim_resnet18

BOOK = Path(__file__).parents[2] / "nbs/1_book"
CHAPTERS = [path.stem for path in sorted(BOOK.glob("*.ipynb")) if path.stem != "00_notation"]
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS)


def cells(chapter):
    return json.loads((BOOK / f"{chapter}.ipynb").read_text(encoding="utf-8"))["cells"]


def source(cell):
    return "".join(cell["source"])


def code(chapter):
    return [source(cell) for cell in cells(chapter) if cell["cell_type"] == "code"]


def shown(chapter):
    outputs = [output for cell in cells(chapter) for output in cell.get("outputs", [])]
    return "".join(
        "".join(output.get("text") or output["data"].get("text/markdown", [])) for output in outputs
    )


def test_the_chapters_are_numbered_in_order():
    assert [int(name[:2]) for name in CHAPTERS] == list(range(1, 16))


@each_chapter
def test_outside_the_exports_only_public_names_are_imported(chapter):
    public = {"ocar_repro": ocar_repro.__all__, "ocar_repro.cli": ["main"]}
    public["ocar_repro.fisher"] = ocar_repro.fisher.__all__
    cells = [cell for cell in code(chapter) if not cell.startswith("#| exports")]
    for node in ast.walk(ast.parse("\n".join(cells))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("ocar_repro") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ocar_repro"):
            names = {alias.name for alias in node.names}
            assert node.module == "ocar_repro.plots" or names <= set(public.get(node.module, []))
            assert not any(name.startswith(("_", "*")) for name in names)
        elif isinstance(node, ast.Attribute):
            assert not re.match(r"_[^_]", node.attr), node.attr


@each_chapter
def test_nothing_is_hidden_or_read_from_the_repository(chapter):
    text = "\n".join(code(chapter))
    allowed = {"default_exp", "exports", "fig-alt", "slow", "warning"}
    assert set(re.findall(r"^#\| *([\w-]+)", text, re.M)) <= allowed
    assert not re.search(r"\.\./|__file__|\b(results|nbs|benchmarks|examples)/", text)


@each_chapter
def test_every_figure_is_stored_and_described(chapter):
    def has_figure(cell):
        return any("image/png" in output.get("data", {}) for output in cell.get("outputs", []))

    figures = [cell for cell in cells(chapter) if has_figure(cell)]
    assert figures
    assert figures == [cell for cell in cells(chapter) if "#| fig-alt" in source(cell)]


@each_chapter
def test_each_exercise_has_a_folded_and_checked_solution(chapter):
    book = cells(chapter)
    places = [i for i, cell in enumerate(book) if "<details>" in source(cell)]
    assert len(places) in (2, 3)
    assert source(book[places[0]]).count("## Exercises") == 1
    for number, place in enumerate(places, 1):
        question, solution, after = book[place : place + 3]
        assert f"**{number}. " in source(question)
        assert "assert" in source(solution)
        assert solution["metadata"] == {"jupyter": {"source_hidden": True}}
        assert source(after).startswith("</details>")


def test_ocar_takes_about_60_lines():
    parts = [c for c in code("09_ocar_in_60_lines") if re.match("def factors|class PlainOcar", c)]
    assert len(parts) == 2
    assert sum(bool(line.strip()) for part in parts for line in part.splitlines()) <= 60


def test_the_live_chapter_runs_without_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OCAR_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with plt.rc_context():
        for cell in code("11_split_cifar100"):
            assert "run(" not in cell or namespace["benchmark"] == "digits"  # so never a download
            exec(cell, namespace)
    plt.close("all")
    assert "DOWNLOAD = True" in capsys.readouterr().out
    assert set(namespace["scores"].index) == {"er", "ocar"}
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_the_live_chapter_shows_a_real_run():
    text = shown("11_split_cifar100")
    assert "not found" not in text
    assert len(re.findall(r"Task \d: (?:[a-z_]+, ){4}[a-z_]+\n", text)) >= 2


def test_the_gpu_chapter_counts_the_benchmark_s_network():
    namespace = {}
    for cell in code("12_on_a_gpu"):
        if cell.startswith(("import", "def slim_resnet")):
            exec(cell, namespace)
    plain, ours = namespace["slim_resnet"](), slim_resnet18((32, 32, 3), 100)
    assert [p.shape for p in plain.parameters()] == [p.shape for p in ours.parameters()]


@pytest.mark.parametrize("method", ["er", "ocar", "ocar-ace"])
def test_the_results_chapter_shows_the_shipped_records(method):
    with files("ocar_repro").joinpath("recorded.csv").open() as file:
        acc = pd.read_csv(file).query("benchmark == 'cifar100' and method == @method")["acc"]
    entry = f"{acc.mean():.1f}±{acc.std():.1f} ({len(acc)})"
    assert entry in shown("13_results"), "run make outputs on nbs/1_book/13_results.ipynb"
