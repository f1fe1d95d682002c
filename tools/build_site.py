"""Render the notebooks, with their stored outputs, into _docs/."""

import csv
import os
import re
import shutil
import subprocess
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from execnb.nbio import read_nb, write_nb
from nbdev.processors import FilterDefaults
from site_downloads import ROOT, html_page, read_settings, write_downloads

NBS, WORK, OUT = ROOT / "nbs", ROOT / "_proc", ROOT / "_docs"
# Quarto fetches a widget loader for any page with a DataFrame. We have no widgets.
WIDGET_LOADER = re.compile(
    r'<script src="https:[^"]*/(jquery|require)\.min\.js"[^>]*></script>'
    r"|<script[^>]*>define\(.jquery.*?</script>"
)
# Where `python -m http.server` puts a site that does not know its address. site.js corrects it.
STAND_IN = "http://localhost:8000/"
REDIRECT = """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>Moved</title>
<script>location.replace("{to}" + location.hash)</script>
<meta http-equiv="refresh" content="0; url={to}"><a href="{to}">This page has moved.</a></html>"""


def write_redirects() -> None:
    """Links to the pages of an earlier release lead to where those are now."""
    with (NBS / "moved.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            (path := OUT / f"{row['old']}.html").parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as page:
                page.write(REDIRECT.format(to="../" * row["old"].count("/") + f"{row['new']}.html"))


def public_address(remote: str) -> str:
    """A git remote as a web address, without any password. A local folder has none."""
    url = urlsplit(re.sub(r"^[\w.-]+@([\w.-]+):", r"ssh://\1/", remote.strip()))
    if url.scheme not in ("https", "http", "ssh") or "." not in (url.hostname or ""):
        return ""
    host = url.hostname if url.scheme == "ssh" else url.netloc.rpartition("@")[2]
    return f"https://{host}{url.path}"


def addresses(settings: dict[str, str], remote: str = "") -> tuple[str, str]:
    """Those of the site and of the repository, each empty if it is unknown."""
    configured = settings["doc_host"] and settings["doc_host"].rstrip("/") + settings["doc_baseurl"]
    site = os.environ.get("SITE_URL") or configured
    repository = os.environ.get("REPOSITORY_URL") or settings["git_url"] or public_address(remote)
    return site and site.rstrip("/") + "/", repository.rstrip("/").removesuffix(".git")


def how_to_get_it(site: str, repository: str, wheel: str, archive: str = "") -> str:
    package = f"git+{repository}" if repository else f"{site or STAND_IN}downloads/{wheel}"
    commands = f"pip install {package}\nocar demo  # ER and OCAR on digits"
    if repository:
        commands += f"\ngit clone {repository}  # the notebooks and the tests too"
    unknown = "" if site or repository else f' data-built-for="{STAND_IN}"'
    html = f'<pre class="get-it"><code{unknown}>{escape(commands)}</code></pre>'
    if archive:
        html += f'<p><a href="downloads/{archive}" download>Download the source</a>, '
        html += "to run the notebooks and the tests.</p>"
    return html


def write_source_archive() -> str:
    """The latest commit as a download, and its name. Outside a clone there is none."""
    name = "ocar_repro-source.zip"
    command = ["git", "archive", "--prefix=ocar_repro/", "-o", OUT / "downloads" / name, "HEAD"]
    if not (ROOT / ".git").exists():
        return ""
    subprocess.run(command, cwd=ROOT, check=True)
    return name


def fold_plotting_code(notebook: Any) -> None:
    for cell in notebook.cells:
        if cell.source.startswith("#| fig-alt"):
            cell.source = f"#| code-fold: true\n#| code-summary: The figure's code\n{cell.source}"


def page_links(page: Path, built_for: str, repository: str, branch: str) -> str:
    """`built_for` is the download's stand-in for an unknown address, which site.js replaces."""
    up = "../" * (len(page.parts) - 1) or "./"
    stand_in = f' data-built-for="{escape(built_for)}"' if built_for else ""
    links = [
        f'<a href="{up}downloads/{page.as_posix()}" download="{page.name}"{stand_in}>'
        '<i class="bi bi-download"></i> Download this notebook</a>',
        "<span>to run in Jupyter, or to upload to Colab</span>",
    ]
    if repository:
        source = escape(f"{repository}/blob/{branch}/nbs/{page.as_posix()}")
        links.append(f'<a href="{source}"><i class="bi bi-git"></i> Source</a>')
    return f'<p class="page-links">{" ".join(links)}</p>'


def render(pages: list[Path]) -> None:
    for folder in (WORK, OUT):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(NBS, WORK, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for page in pages:
        notebook = read_nb(NBS / page)
        FilterDefaults()(notebook)
        if page.parts[0] == "1_book":
            fold_plotting_code(notebook)
        write_nb(notebook, WORK / page)
    subprocess.run(
        ["quarto", "render", "--no-execute", "--log-level", "warning"], cwd=WORK, check=True
    )
    shutil.move(WORK / "_docs", OUT)


def main() -> None:
    pages = sorted(path.relative_to(NBS) for path in NBS.rglob("*.ipynb"))
    pages = [page for page in pages if not any(part.startswith(".") for part in page.parts)]
    settings = read_settings()
    origin = ["git", "config", "remote.origin.url"]
    remote = subprocess.run(origin, cwd=ROOT, capture_output=True, text=True).stdout
    site, repository = addresses(settings, remote)
    stand_in = "" if site else STAND_IN
    render(pages)
    wheel = write_downloads(pages, OUT, site or stand_in)
    archive = "" if repository else write_source_archive()
    for page in pages:
        path = OUT / html_page(page)
        html = WIDGET_LOADER.sub("", path.read_text(encoding="utf-8"))
        end = html.index("</header>", html.index('id="title-block-header"'))
        links = page_links(page, stand_in, repository, settings["branch"])
        if page.name in ("index.ipynb", "contributing.ipynb"):
            links += how_to_get_it(site, repository, wheel, archive)
        path.write_text(html[:end] + links + html[end:], encoding="utf-8")
    write_redirects()


if __name__ == "__main__":
    main()
