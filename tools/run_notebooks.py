"""Run notebooks from top to bottom, each in a process of its own, and optionally store outputs."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

from execnb.nbio import read_nb, write_nb
from execnb.shell import CaptureShell

# Imported once and inherited by every process, since they take longer than most notebooks.
PRELOAD = ["torch", "torchvision", "pandas", "seaborn", "sklearn.datasets", "execnb.shell"]


def run_notebook(path: Path, run_slow: bool, store: bool) -> str | None:
    """The traceback of the first cell that fails, if one does."""
    notebook, shell = read_nb(path), CaptureShell()
    with chdir(path.parent):
        for cell in notebook.cells:
            if cell.cell_type != "code" or ("#| slow" in cell.source and not run_slow):
                continue
            source, cell.outputs = cell.source, []
            cell.source = source.removesuffix(";")  # execnb would drop printed text as well
            shell.cell(cell)
            cell.source = source
            if shell.exc:
                return shell.prettytb(fname=path)
            if cell.source.endswith(";"):  # as in Jupyter
                cell.outputs = [o for o in cell.outputs if o["output_type"] != "execute_result"]
    if store:
        write_nb(notebook, path)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", type=Path, nargs="+")
    parser.add_argument("--flags", choices=["", "slow"], default="")
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    failed = 0
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for path in options.notebooks:
            started = time.monotonic()
            error = pool.submit(run_notebook, path, options.flags == "slow", options.store).result()
            print(f"{path}: {error or 'ok'} ({time.monotonic() - started:.0f} s)", flush=True)
            failed += error is not None
    print(f"notebooks: {len(options.notebooks) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
