"""The site's checker must itself be able to fail, and a download must run alone."""

import json
import shutil
from pathlib import Path

import nbformat
import pytest
from build_site import addresses, how_to_get_it, page_links
from check_site import problems, stale_output
from nbclient import NotebookClient
from site_downloads import ROOT, standalone, tool_requirements

DOWNLOAD = '<a href="index.ipynb" download>notebook</a>'
SOUND = """<nav id="quarto-sidebar"><a href="./index.html">Home</a></nav>
<section id="top" class="level2"></section><a href="index.html#top">up</a><code>$x$</code>
<pre>$y$</pre><img src="data:," alt="A curve">"""
INSTALL = '%pip install "{SITE}downloads/ours.whl"'


def found(site, html, sources=(INSTALL,)):
    (site / "downloads").mkdir()
    (site / "downloads/ours.whl").touch()
    (site / "search.json").write_text('[{"href": "index.html#top"}]')
    (site / "index.html").write_text(html)
    cells = [{"cell_type": "code", "source": source} for source in sources]
    (site / "index.ipynb").write_text(json.dumps({"cells": cells}))
    return list(problems(site))


@pytest.mark.parametrize(
    ("html", "message"),
    [
        (DOWNLOAD, None),
        ("", "no download"),
        (DOWNLOAD + '<a href="gone.html">x</a>', "no page or file"),
        (DOWNLOAD + '<a href="index.ipynb">x</a>', "no page or file"),
        (DOWNLOAD + '<a href="#bottom">x</a>', "no anchor"),
        (DOWNLOAD + '<img src="figure.png" alt="A curve">', "no page or file"),
        (DOWNLOAD + '<img src="data:," alt=" ">', "no alt text"),
        (DOWNLOAD + '<script src="https://example.org/maths.js"></script>', "needs the network"),
        (DOWNLOAD + '<section id="new" class="level2"></section>', "search does not know"),
        (DOWNLOAD + "<p>$a^2$</p>", "raw LaTeX"),
        (DOWNLOAD + r"<p>\frac12</p>", "raw LaTeX"),
    ],
)
def test_each_fault_is_found(tmp_path, html, message):
    assert [message in p for p in found(tmp_path, SOUND + html)] == ([True] if message else [])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["import torch"], "installs nothing"),
        ([f"SITE = 'file:///home/'\n{INSTALL}"], "a folder of this machine"),
        (['print("stale")\n' + INSTALL], "a stored output lacks"),
        ([INSTALL.replace("ours", "gone")], "gone.whl"),
        ([INSTALL, 'load_runs("../../results")'], "reads ../../results"),
    ],
)
def test_a_download_that_cannot_run_is_found(tmp_path, sources, message):
    assert [message in p for p in found(tmp_path, SOUND + DOWNLOAD, sources)] == [True]


def test_a_page_outside_the_sidebar_is_found(tmp_path):
    (tmp_path / "lost.html").write_text(DOWNLOAD)
    (problem,) = found(tmp_path, SOUND + DOWNLOAD)
    assert problem.startswith("lost.html: not in the sidebar")


def test_links_to_the_repository_are_left_out_until_its_address_is_known(monkeypatch):
    settings, page = dict.fromkeys(["doc_host", "doc_baseurl", "git_url"], ""), Path("a/b.ipynb")
    monkeypatch.delenv("SITE_URL", raising=False)
    monkeypatch.delenv("REPOSITORY_URL", raising=False)
    assert addresses(settings) == ("", "")
    assert "Source" not in page_links(page, "", "", "main")
    settings = {
        "doc_host": "https://a.test",
        "doc_baseurl": "/b",
        "git_url": "https://c.test/d.git",
    }
    assert addresses(settings) == ("https://a.test/b/", "https://c.test/d")
    monkeypatch.setenv("REPOSITORY_URL", "https://e.test/f")
    links = page_links(page, "", addresses(settings)[1], "main")
    assert '"https://e.test/f/blob/main/nbs/a/b.ipynb"' in links


def test_a_download_fetches_the_records_that_it_reads(tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    page = Path("4_evidence/06_other_benchmarks.ipynb")
    notebook, folders = standalone(page, f"{site.as_uri()}/", "ours.whl", {})
    assert folders == {"results"}
    nbformat.validate(notebook)
    assert f"{site.as_uri()}/3_guides/benchmarks.html" in nbformat.writes(notebook)
    shutil.make_archive(site / "downloads/results", "zip", ROOT, "results")
    empty.mkdir()
    NotebookClient(notebook, resources={"metadata": {"path": empty}}).execute()
    assert (empty / "ocar_files/results/runs/mnist").is_dir()


def test_a_download_installs_the_tools_that_it_imports():
    page = Path("9_source/07_benchmarks/06_experiment.ipynb")
    notebook, _ = standalone(page, "https://a.test/", "ours.whl", tool_requirements())
    assert '%pip install -q "fastcore==' in notebook.cells[0].source


@pytest.mark.parametrize(("shown", "is_stale"), [("43 of 305 steps\n", False), ("43 305\n", True)])
def test_an_output_that_its_code_no_longer_gives_is_found(shown, is_stale):
    for source in ('print(f"{a} of {b}")', 'for _ in "x":\n    print(a, "of", b)'):
        assert any(stale_output({"source": source, "outputs": [{"text": [shown]}]})) == is_stale


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@a.test:b/c.git\n", "https://a.test/b/c"),
        ("https://user:secret@a.test/b/c.git", "https://a.test/b/c"),
        ("ssh://git@a.test:2222/b/c", "https://a.test/b/c"),
        ("/home/someone/c", ""),
        ("file:///home/someone/c", ""),
    ],
)
def test_the_address_to_clone_comes_from_the_remote(remote, address, monkeypatch):
    monkeypatch.delenv("REPOSITORY_URL", raising=False)
    _, repository = addresses(dict.fromkeys(["doc_host", "doc_baseurl", "git_url"], ""), remote)
    expected = f"git clone {address}" if address else "pip install https://d.test/downloads/e.whl"
    assert repository == address and expected in how_to_get_it("https://d.test/", address, "e.whl")


def test_no_page_hides_the_imports_of_its_code():
    for path in (ROOT / "nbs").rglob("*.ipynb"):
        assert "#| export\\n" not in path.read_text(encoding="utf-8"), f"{path}: use exports"
