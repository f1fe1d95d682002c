"""Run notebooks side by side, each in a one-thread process, and optionally store their outputs."""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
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
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args()
    # A thread pool stalls whenever another process holds one of its cores.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", "1"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD if len(options.notebooks) > 3 else [])

    def fails(path: Path) -> bool:
        started = time.monotonic()
        with ProcessPoolExecutor(1, context) as process:
            job = process.submit(run_notebook, path, options.flags == "slow", options.store)
            try:
                error = job.result()
            except BrokenProcessPool:
                error = "its process died"
        print(f"{path}: {error or 'ok'} ({time.monotonic() - started:.0f} s)\n", end="", flush=True)
        return error is not None

    with ThreadPoolExecutor(options.jobs) as pool:
        failed = sum(pool.map(fails, options.notebooks))
    print(f"notebooks: {len(options.notebooks) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
