"""Tables as LaTeX that pdfLaTeX compiles, whatever their names, width and length.

pandas' Styler writes each tabular and escapes LaTeX's ten special characters. It can neither shrink
a table to the line nor split one over pages, so the float around the tabular is written here.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.io.formats.style import Styler

from ocar_repro._legends import display_name
from ocar_repro._report.tables import INDENT, Best, Section

_LINES_ON_A_PAGE = 36
_WAITING_FLOATS = 12  # LaTeX gives up when too many tables wait for a place
_PACKAGES = r"% Needs \usepackage{booktabs,graphicx}"
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_NEW_PAGE = "\n\\clearpage\n"


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.title() if letter.isupper() else name.lower()}$"


_NOT_ESCAPED_BY_STYLER = {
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
    **{letter: _greek_command(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"},
}


def _escape_the_rest(cell: object) -> str:
    text = str(cell).translate(str.maketrans(_NOT_ESCAPED_BY_STYLER))
    text = re.sub("-(?=-)", "-{}", text)  # two hyphens would become a dash
    text = re.sub(r"^-(?=\d)", "$-$", text)
    return re.sub(f"^{INDENT}", r"\\quad ", text)


def _escaped(header: list[str], body: list[list[str]]) -> Styler:
    styler = pd.DataFrame(body, columns=header).style.hide(axis="index")
    styler.format(_escape_the_rest, escape="latex")
    styler.format_index(_escape_the_rest, escape="latex", axis="columns")
    return styler


def _float(heading: str, header: list[str], body: list[list[str]]) -> str:
    # Styler escapes no caption, so the heading passes through it as a table's only cell.
    caption = _escaped([heading], []).to_string().rstrip("\n")
    alignment = "l" + "r" * (len(header) - 1)
    bold = [["textbf:--rwrap" if isinstance(cell, Best) else "" for cell in line] for line in body]
    styler = _escaped(header, [[display_name(name), *cells] for name, *cells in body])
    styler.apply(lambda _: np.array(bold), axis=None)
    tabular = styler.to_latex(column_format=alignment, hrules=True).rstrip()
    start = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    return "\n".join([*start, _SHRINK_TO_FIT, tabular + "}", r"\end{table}"])


def _pages(body: list[list[str]]) -> list[list[list[str]]]:
    "The lines of each page. A method's indented lines, of which it has two at most, stay with it."
    if len(body) <= _LINES_ON_A_PAGE:
        return [body]
    pages: list[list[list[str]]] = [[]]
    for line in body:
        if len(pages[-1]) >= _LINES_ON_A_PAGE - 2 and not line[0].startswith(INDENT):
            pages.append([])
        pages[-1].append(line)
    return pages


def as_latex(section: Section) -> str:
    "A LaTeX table, or several numbered ones where it is longer than a page."
    header, *body = section.lines
    pages = _pages(body)
    if len(pages) == 1:
        return _float(section.heading, header, body)
    return _NEW_PAGE.join(
        _float(f"{section.heading} ({number} of {len(pages)})", header, page)
        for number, page in enumerate(pages, 1)
    )


def latex_report(sections: Sequence[Section]) -> str:
    r"The text of `report.tex`, for a paper to `\input`."
    tables = [as_latex(section) for section in sections]
    starts = range(0, len(tables), _WAITING_FLOATS)
    groups = ["\n\n".join(tables[start : start + _WAITING_FLOATS]) for start in starts]
    return f"{_PACKAGES}\n\n{_NEW_PAGE.join(groups)}\n"
