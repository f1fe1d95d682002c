"""The package as users get it, and the rules of its layout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib.util import resolve_name
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from ocar_repro._methods.methods import IN_THE_PAPER
from ocar_repro._report.report import as_markdown, sections
from ocar_repro._report.summary import summarise

ROOT = Path(__file__).parents[1]
# A room imports only from the rows below its own.
ROWS = [
    ["__main__", "__init__"],
    ["cli"],
    ["_commands"],
    ["_sweep", "_report"],
    ["plots"],
    ["_run", "_online"],
    ["_build"],
    ["_learners", "_data"],
    ["optim"],
    ["_curvature", "_parts"],
    ["fisher", "factors", "kronecker"],
    ["_gpu", "_cpu"],
    ["_files"],
]
ROW_OF = {room: row for row, rooms in enumerate(ROWS) for room in rooms}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in ROOT.glob("ocar_repro/**/*.py")
    if path.name != "_modidx.py"
}


def wrong_imports(module, source):
    room, names = module.split(".")[1], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{base}.{alias.name}" for alias in node.names]
    ours = {name for name in names if name.split(".")[0] == "ocar_repro"} - {
        "ocar_repro.__version__"
    }
    rooms = {name: f"{name}.".split(".")[1] for name in ours}
    wrong = [n for n, to in rooms.items() if to != room and ROW_OF.get(to, 0) <= ROW_OF[room]]
    return wrong + [n for n in ours if room == "_learners" and "_parts.metrics" in n]


def test_imports_run_one_way():
    assert {module.split(".")[1] for module in MODULES} == ROW_OF.keys()
    assert [n for module, source in MODULES.items() for n in wrong_imports(module, source)] == []


@pytest.mark.parametrize(
    "line",
    [
        "from .._run.runner import run",
        "from .. import plots",
        "from ocar_repro._run import bench",
        "from ocar_repro import run",
        "def f():\n    import ocar_repro._sweep.grid",
    ],
)
def test_every_spelling_of_a_wrong_import_is_seen(line):
    assert wrong_imports("ocar_repro._online.learner", line)


@pytest.mark.parametrize("room", ["_run", "_online"])
def test_the_callers_of_a_learner_neither_probe_it_nor_touch_its_private_names(room):
    for module, source in MODULES.items():
        if module.startswith(f"ocar_repro.{room}."):
            assert not re.search(r"(getattr|hasattr|isinstance|vars)\([\w.]*learner\b", source)
            private = re.findall(
                r"(\w+|\))\._[a-z]\w*", re.sub(r"^ *from .*", "", source, flags=re.M)
            )
            assert set(private) <= {"self"}, module


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "ocar_repro", source / "ocar_repro")
    for name in (
        "setup.py",
        "settings.ini",
        "pyproject.toml",
        "MANIFEST.in",
        "README.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        shipped = set(archive.namelist())
    files = [path for path in source.glob("ocar_repro/**/*.*") if path.suffix != ".pyc"]
    assert {path.relative_to(source).as_posix() for path in files} <= shipped
    script = """
import sys
sys.modules.update(dict.fromkeys(["nbdev", "fastcore", "jupyter", "nbformat"]))
from ocar_repro import KFAC, __file__ as location
assert location.startswith(sys.argv[1]), location
loaded = {name.split(".")[1] for name in sys.modules if name.startswith("ocar_repro.")}
assert loaded <= {"_curvature", "_cpu", "_gpu", "_files", "fisher", "factors", "kronecker"}
from importlib.metadata import distribution
(command,) = distribution("ocar_repro").entry_points.select(group="console_scripts", name="ocar")
sys.exit(command.load()(["demo", "--out", "demo"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "site"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Acc +AAA +WC-Acc +Probed.*\nER( +\d+\.\d){5}.*\nOCAR ", done.stdout)
    assert "100%" in done.stderr
    assert len(Image.open(tmp_path / "demo/stability_gap.png").getcolors(1 << 20)) > 50


@pytest.mark.parametrize(
    ("page", "folder"),
    [
        ("4_evidence/03_cifar100", "runs/cifar100"),
        ("4_evidence/05_all_methods", "studies/first-tasks"),
        ("4_evidence/06_other_benchmarks", "runs/tinyimagenet"),
    ],
)
def test_the_book_s_tables_are_those_of_the_records(page, folder):
    cells = json.loads((ROOT / f"nbs/{page}.ipynb").read_text(encoding="utf-8"))["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    shown = "".join(line for data in outputs for line in data.get("text/markdown", []))
    for table in summarise(ROOT / "results" / folder):
        rows = [row for row in table.rows if row.method in IN_THE_PAPER]
        table = replace(table, rows=rows)
        assert as_markdown(sections(table)[0]) in shown, f"run make outputs on nbs/{page}.ipynb"


def test_the_readme_is_short_and_its_table_is_that_of_the_records():
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    assert len(lines) <= 110
    runs = pd.read_csv(ROOT / "ocar_repro/recorded.csv")
    names = {"er": "ER", "ocar": "**OCAR**", "ocar-max": "`ocar-max`"}
    for method, name in names.items():
        # The densest schedule of a seed counts, and "every" sorts first.
        ours = runs[runs["method"] == method].sort_values("eval").drop_duplicates("seed")
        (line,) = [line for line in lines if line.startswith(f"| {name}, {len(ours)} seeds")]
        shown = [float(cell.split()[0]) for cell in line.split("|")[2:5]]
        anytime, worst = ours.query("eval != 'tasks'"), ours.query("eval == 'every'")
        means = [ours["acc"].mean(), anytime["aaa"].mean(), worst["wc_acc"].mean()]
        assert shown == pytest.approx(means, abs=0.051), "run make outputs on nbs/index.ipynb"


def test_no_stored_output_names_a_path_of_its_machine():
    for path in (ROOT / "nbs").rglob("*.ipynb"):
        assert "site-packages" not in path.read_text(encoding="utf-8"), path


def test_make_refuses_an_old_python_before_it_makes_an_environment(tmp_path):
    for name in ("Makefile", "settings.ini", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = ["make", "demo", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and "is Python 3.10, and 3.11 or later is needed" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_first_batch_of_the_demo_imports_no_large_library():
    """Importing SymPy or Dynamo takes seconds, which would be shown as training."""
    script = """
import sys
from ocar_repro import run
for method in ("er", "ocar"):
    run(benchmark="digits", method=method, stop_after_task=1, no_probe=True, device="cpu")
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
