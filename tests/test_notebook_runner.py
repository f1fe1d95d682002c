"""The outputs that `make outputs` stores are the ones Jupyter would show."""

import subprocess
import sys
from pathlib import Path

import nbformat

RUNNER = Path(__file__).parents[1] / "tools/run_notebooks.py"


def test_a_final_semicolon_hides_the_value_but_not_what_was_printed(tmp_path):
    path, sources = tmp_path / "cells.ipynb", ["print('shown')\n1 + 1;", "print('shown')\n1 + 1"]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    subprocess.run([sys.executable, RUNNER, "--store", path], check=True)
    quiet, plain = nbformat.read(path, 4).cells
    assert [quiet.source, plain.source] == sources
    assert [output.get("text") for output in quiet.outputs] == ["shown\n"]
    assert [output.output_type for output in plain.outputs] == ["stream", "execute_result"]
