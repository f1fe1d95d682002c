"""Measure how processor time and peak memory grow when a job grows tenfold.

Each measurement is a fresh process on one thread. It counts what the job adds after the imports,
and after the job's input has been written. All inputs are made up. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ocar_repro import run
from ocar_repro._benchmarks.streams import make_stream
from ocar_repro._data.folder import load_folder
from ocar_repro._data.tensors import load_samples
from ocar_repro._files import save_json
from ocar_repro._report.report import write_report
from ocar_repro._run import machine

Job = Callable[[], object]
RECORD = Path(__file__).parents[2] / "results/runs/cifar100/er/seed0/result.json"


def report(settings: int, folder: Path, key: str = "lr") -> Job:
    "`ocar report` on ER at many learning rates, three seeds each: one long table."
    record, random = json.loads(RECORD.read_text()), np.random.default_rng(0)
    for index in range(3 * settings):
        setting, seed = divmod(index, 3)
        record["config"] |= {key: setting + 1, "seed": seed}
        (folder / str(index)).mkdir()
        scores = {"seed": seed, "acc": random.normal(30, 3)}
        (folder / str(index) / "result.json").write_text(json.dumps(record | scores))
    return lambda: write_report(folder, folder / "report")


def report_of_tables(settings: int, folder: Path) -> Job:
    "The same at many memory sizes, each of which is a table of its own."
    return report(settings, folder, "memory_size")


def load_files(images: int, folder: Path) -> Job:
    "The first load of 100 class folders of 32-pixel PNG files, with the digest and the stream."
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for label in range(100):
        (home := folder / "set" / str(label)).mkdir(parents=True)
        Image.fromarray(pixels).save(home / "0.png")
        for index in range(1, images // 100):  # hard links count as files, and need no room
            (home / f"{index}.png").hardlink_to(home / "0.png")

    def job() -> None:
        dataset = load_folder(folder / "set")
        assert dataset.describe()["train_images"] == images * 4 // 5
        make_stream(dataset, tasks=20, batch_size=10, validation=0.05, seed=0)

    return job


def load_tensors(images: int, folder: Path) -> Job:
    "A pair of tensors of 32-pixel images in 100 classes, with the digest."
    x = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8).expand(images, -1, -1, -1)
    return lambda: load_samples((x, torch.arange(images) % 100)).describe()


def whole_run(classes: int, folder: Path, samples: int = 4000) -> Job:
    "ER in 5 tasks, with evaluation and the probe, on 4,000 vectors of 16 values."
    y = torch.arange(samples) % classes
    x = torch.randn(classes, 16)[y] + 0.3 * torch.randn(len(y), 16)
    return lambda: run(data=(x, y), method="er", out=folder / "run", device="cpu", quiet=True)


def whole_run_with_more_data(classes: int, folder: Path) -> Job:
    "The same on 10 vectors a class. Each is scored for each class, so that work is hundredfold."
    return whole_run(classes, folder, 10 * classes)


JOBS: dict[str, tuple[Callable[[int, Path], Job], int]] = {
    make.__name__: (make, size)
    for make, size in [
        (report, 30),
        (report_of_tables, 30),
        (load_files, 60_000),
        (load_tensors, 60_000),
        (whole_run, 100),
        (whole_run_with_more_data, 100),
    ]
}


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def measure(name: str, size: int) -> dict[str, object]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, machine.computing(threads=1):
        os.environ["XDG_CACHE_HOME"] = str(Path(folder, "cache"))
        job = JOBS[name][0](size, Path(folder))
        before, started = megabytes("VmRSS"), time.process_time()
        job()
        seconds = round(time.process_time() - started, 2)
        added = round(megabytes("VmHWM") - before)
        return {"job": name, "size": size, "cpu_seconds": seconds, "added_memory_mb": added}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the jobs that are not measured again stay in it")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--size", type=int, help="measure one job at this size, and print it")
    options = parser.parse_args()
    if options.size:
        print(json.dumps(measure(options.jobs[0], options.size)))
        sys.exit()
    rows = json.loads(options.out.read_text())["measurements"] if options.out.exists() else []
    with machine.computing(threads=1):
        about = {"hardware": machine.hardware(torch.device("cpu")), "versions": machine.versions()}
    for name in options.jobs:
        rows = [row for row in rows if row["job"] != name]
        for size in (JOBS[name][1], 10 * JOBS[name][1]):
            command = [sys.executable, __file__, options.out, f"--jobs={name}", f"--size={size}"]
            rows.append(json.loads(subprocess.check_output(command)))
            print(rows[-1], flush=True)
        jobs = {row["job"]: JOBS[row["job"]][0].__doc__ for row in rows}
        save_json({"format": 1, **about, "jobs": jobs, "measurements": rows}, options.out)
