"""Turn each notebook into one that runs alone, and put what it needs beside it on the site."""

import ast
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path
from urllib.parse import urljoin

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from nbdev.doclinks import _nbpath2html

ROOT = Path(__file__).resolve().parents[1]
PACKAGING = ["setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]
LOCAL_FILES = "ocar_files"
RELATIVE_PATH = re.compile(r"""(?<=["'])(?:\.\./)+\w+""")
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+\.ipynb")
STILL = re.compile(r'(?<=src=")(\.\./)?live/')

INSTALL = """\
# Run this cell first. It installs what is missing, and ocar_repro comes from the book's own site.
from importlib.util import find_spec

SITE = "{site}"
if find_spec("ocar_repro") is None:
    %pip install -q "{{SITE}}downloads/{wheel}"
"""
INSTALL_TOOL = """\
if find_spec("{module}") is None:
    %pip install -q "{requirement}"
"""
FETCH = """
# This notebook reads the project's {folder} folder.
import io, urllib.request, zipfile

with urllib.request.urlopen(SITE + "downloads/{folder}.zip") as response:
    zipfile.ZipFile(io.BytesIO(response.read())).extractall("{local}")
"""


def read_settings() -> dict[str, str]:
    parser = ConfigParser(delimiters=["="])
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    return dict(parser["DEFAULT"])


def html_page(notebook: Path) -> Path:
    """nbdev drops the number from a notebook's name."""
    return Path(_nbpath2html(notebook))


def build_wheel(folder: Path) -> str:
    """Build from a copy, since setuptools leaves files behind and packs its stale ones."""
    with tempfile.TemporaryDirectory() as source:
        shutil.copytree(ROOT / "ocar_repro", Path(source, "ocar_repro"))
        for name in PACKAGING:
            shutil.copy(ROOT / name, source)
        build = ["-m", "build", "--wheel", "--no-isolation", "--outdir", str(folder), source]
        done = subprocess.run([sys.executable, *build], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    (wheel,) = folder.glob("*.whl")
    return wheel.name


def tool_requirements() -> dict[str, str]:
    """For each module that only the development requirements install, its requirement."""
    lines = read_settings()["dev_requirements"].split()
    by_name = {re.split("[<>=]", line)[0].lower(): line for line in lines}
    return {
        module: by_name[name.lower()]
        for module, names in packages_distributions().items()
        for name in names
        if name.lower() in by_name
    }


def imported_modules(source: str) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(TransformerManager().transform_cell(source))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return {name.split(".")[0] for name in names}


def standalone(
    page: Path, site: str, wheel: str, tools: dict[str, str]
) -> tuple[nbformat.NotebookNode, set[str]]:
    """The notebook at `page` below nbs/, and the folders of the project that it reads."""
    notebook = nbformat.read(ROOT / "nbs" / page, 4)
    folders, modules = set(), set()

    def localise(match: re.Match[str]) -> str:
        target = posixpath.normpath(f"nbs/{page.parent.as_posix()}/{match[0]}")
        if "/" in target or not (ROOT / target).is_dir():
            return match[0]
        folders.add(target)
        return f"{LOCAL_FILES}/{target}"

    def on_site(match: re.Match[str]) -> str:
        return urljoin(site + page.as_posix(), html_page(Path(match[0])).as_posix())

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.source = RELATIVE_PATH.sub(localise, cell.source)
            modules |= imported_modules(cell.source)
        else:
            cell.source = STILL.sub(f"{site}live/", RELATIVE_LINK.sub(on_site, cell.source))
    first = INSTALL.format(site=site, wheel=wheel)
    for module in sorted(modules & tools.keys()):
        first += INSTALL_TOOL.format(module=module, requirement=tools[module])
    for folder in sorted(folders):
        first += FETCH.format(folder=folder, local=LOCAL_FILES)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first.rstrip(), id="install"))
    notebook.nbformat_minor = 5
    return notebook, folders


def write_downloads(pages: list[Path], out: Path, site: str) -> str:
    """Fill `out`/downloads, for a site whose address is `site`, and name the wheel."""
    downloads, folders = out / "downloads", set()
    wheel, tools = build_wheel(downloads), tool_requirements()
    for page in pages:
        notebook, needed = standalone(page, site, wheel, tools)
        (downloads / page).parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, downloads / page)
        folders |= needed
    for folder in folders:
        shutil.make_archive(str(downloads / folder), "zip", ROOT, folder)
    return wheel
