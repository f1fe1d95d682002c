"""The outputs that `make outputs` stores are the ones Jupyter would show."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat

RUNNER = Path(__file__).parents[2] / "tools/run_notebooks.py"


def test_a_final_semicolon_hides_the_value_but_not_what_was_printed(tmp_path):
    path, sources = tmp_path / "cells.ipynb", ["print('shown')\n1 + 1;", "print('shown')\n1 + 1"]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    subprocess.run([sys.executable, RUNNER, "--store", path], check=True)
    quiet, plain = nbformat.read(path, 4).cells
    assert [quiet.source, plain.source] == sources
    assert [output.get("text") for output in quiet.outputs] == ["shown\n"]
    assert [output.output_type for output in plain.outputs] == ["stream", "execute_result"]


def test_each_notebook_has_one_thread_and_a_crash_stops_no_other(tmp_path):
    sources = {
        "crash": "import os\nos._exit(1)",
        "error": "1 / 0",
        "sound": "import torch\nassert torch.get_num_threads() == 1",
    }
    paths = [tmp_path / f"{name}.ipynb" for name in sources]
    for path, source in zip(paths, sources.values(), strict=True):
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    free = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, RUNNER, "--jobs", "2", *paths]
    done = subprocess.run(command, env=free, capture_output=True, text=True)
    assert done.returncode == 1
    for words in ("crash.ipynb: its process died", "ZeroDivisionError", "sound.ipynb: ok"):
        assert words in done.stdout
    assert "1 passed, 2 failed" in done.stdout
