"""How a row is told apart in a figure or a paper's table: its name, its marker and its dashes."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ocar_repro._methods.methods import IN_THE_PAPER

_DISPLAY_NAMES = {name: name.upper() for name in IN_THE_PAPER} | {
    "iid": "i.i.d.",
    "gdumb": "GDumb",
    "agem": "A-GEM",
    "er-lwf": "ER+LwF",
    "derpp": "DER++",
    "onpro": "OnPro",
    "ocar-derpp": "OCAR-DER++",
    "er-foof": "ER+FOOF",
    "er-ewc": "ER+EWC",
    "er-mkd": "ER+MKD",
    "mose": "MOSE",
    "ranpac": "RanPAC",
}
_MARKERS = "osD^v<>"
_DASHES = "-", "--", ":", "-."


def display_name(label: str) -> str:
    "A row's `label`, with a published method spelt as in its paper. Any other stays as typed."
    method, bracket, settings = label.partition(" (")
    return _DISPLAY_NAMES.get(method, method) + bracket + settings


def plain_label(name: str, width: int = 45) -> str:
    "A label for matplotlib: `name` on at most three lines, and never read as mathematics."
    return textwrap.fill(name, width, max_lines=3, placeholder=" …").replace("$", r"\$")


def legend_labels(labels: Iterable[str]) -> list[str]:
    "Rows' labels for a legend. Each starts with a space: a leading underscore would hide it."
    return [f" {plain_label(display_name(label))}" for label in labels]


def line_styles(colors: Iterable[str]) -> list[dict[str, Any]]:
    "The style of each line. Up to 28 lines of one colour differ in their marker or their dashes."
    uses: Counter[str] = Counter()
    styles = []
    for color in colors:
        marker = _MARKERS[uses[color] % len(_MARKERS)]
        dashes = _DASHES[uses[color] % len(_DASHES)]
        styles.append({"color": color, "marker": marker, "linestyle": dashes})
        uses[color] += 1
    return styles
