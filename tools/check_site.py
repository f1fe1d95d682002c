"""Check a built site: its links, assets, formulas, outputs, downloads, sidebar and search."""

import ast
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup

RAW_LATEX = re.compile(r"\$\$|\$\S[^$\n]*\$|\\[a-zA-Z]{2,}|\\[(\[]")
CODE = re.compile(r"<pre\b.*?</pre>", re.DOTALL)  # most of the tags, and nothing to check
# A download has no project around it.
OUTSIDE_PATH = re.compile(r"""["'](\.\./)+(results|examples|benchmarks|tools|tests|ocar_repro)""")


def broken_links(path: Path, page: BeautifulSoup, anchors: dict[Path, set[str]]) -> Iterator[str]:
    for tag in page.select("[href], [src]"):
        url = urlsplit(str(tag.get("href") or tag.get("src") or ""))
        if url.scheme or url.netloc:
            if tag.name != "a" and url.scheme != "data":
                yield f"needs the network for {url.geturl()}"
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        if not target.exists() or (target.suffix == ".ipynb" and not tag.has_attr("download")):
            yield f"no page or file at {url.geturl()}"
        elif url.fragment and unquote(url.fragment) not in anchors.get(target, ()):
            yield f"no anchor at {url.geturl()}"


def stale_output(cell: dict[str, Any]) -> Iterator[str]:
    """The words that a cell is sure to print must be in the output that is stored with it."""
    shown = "".join(line for output in cell.get("outputs", ()) for line in output.get("text", ()))
    statements = ast.parse(re.sub(r"(?m)^( *)[%!].*", r"\1pass", "".join(cell["source"]))).body
    for statement in statements:
        match statement:
            case ast.For(body=body):
                statements += body
            case ast.Expr(ast.Call(ast.Name("print"), arguments)):
                texts = (a.values if isinstance(a, ast.JoinedStr) else [a] for a in arguments)
                pieces = [piece for text in texts for piece in text]
                for words in (str(p.value) for p in pieces if isinstance(p, ast.Constant)):
                    if words not in shown:
                        yield f"a stored output lacks {words!r}: run make outputs"


def unusable_download(path: Path, page: BeautifulSoup, site: Path) -> Iterator[str]:
    link = page.select_one('a[download][href$=".ipynb"]')
    if link is None:
        yield "no download of its notebook"
    elif (notebook := path.parent / str(link["href"])).exists():
        cells = json.loads(notebook.read_bytes())["cells"]
        first, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        for cell in cells:
            yield from stale_output(cell) if cell["cell_type"] == "code" else ()
        if "file://" in first:
            yield "its download names a folder of this machine"
        if "pip install" not in first:
            yield "its download installs nothing"
        for name in re.findall(r'downloads/[^"]+', first):
            if not (site / name).exists():
                yield f"its download needs {name}, which is missing"
        if match := OUTSIDE_PATH.search("\n".join(rest)):
            yield f"its download reads {match[0][1:]}"


def unreadable(page: BeautifulSoup) -> Iterator[str]:
    for image in page.select("img"):
        if not str(image.get("alt", "")).strip():
            yield f"no alt text (#| fig-alt) for {str(image.get('src')).rpartition('/')[2][:40]}"
    for tag in page.select("pre, code, script, style, annotation"):
        tag.extract()
    if match := RAW_LATEX.search(page.get_text()):
        yield f"raw LaTeX, {match[0]}"


def problems(site: Path) -> Iterator[str]:
    site = site.resolve()
    if missing := [name for name in ("index.html", "search.json") if not (site / name).exists()]:
        yield from (f"{name} is missing" for name in missing)
        return
    pages = {
        path: BeautifulSoup(CODE.sub("", path.read_text(encoding="utf-8")), "html.parser")
        for path in sorted(site.rglob("*.html"))
    }
    anchors = {path: {str(t["id"]) for t in page.find_all(id=True)} for path, page in pages.items()}
    sidebar = pages[site / "index.html"].select("#quarto-sidebar a[href]")
    listed = {(site / str(link["href"])).resolve() for link in sidebar}
    searched = {entry["href"] for entry in json.loads((site / "search.json").read_bytes())}
    for path, page in pages.items():
        name = path.relative_to(site).as_posix()
        found = list(broken_links(path, page, anchors))
        if not page.select_one("meta[http-equiv=refresh]"):  # a page that has moved
            found += unusable_download(path, page, site)
            found += [] if path in listed else ["not in the sidebar (nbs/_quarto.yml)"]
        for section in page.select("section.level2[id]"):
            if f"{name}#{section['id']}" not in searched:
                found.append(f"search does not know #{section['id']}")
        yield from (f"{name}: {problem}" for problem in [*found, *unreadable(page)])
    for sheet in site.rglob("*.css"):
        if re.search(r"(@import|url\()\s*[\"']?(https?:)?//", sheet.read_text(encoding="utf-8")):
            yield f"{sheet.name}: needs the network"


if __name__ == "__main__":
    found = list(problems(Path(sys.argv[1])))
    print("\n".join(found) or "The site passes its checks.")
    sys.exit(bool(found))
