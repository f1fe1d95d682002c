"""On a CUDA machine: the GPU tests, the benchmark, then the table's runs, within a given time.

Whatever is finished is skipped, and a run that was stopped goes on from its checkpoint.
"""

import argparse
import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from ocar_repro._build.config import Config, configure
from ocar_repro._build.device import choose_device
from ocar_repro._commands import explain
from ocar_repro._files import save_json
from ocar_repro._gpu.fleet import DeviceFailure
from ocar_repro._methods.methods import METHODS
from ocar_repro._run import machine
from ocar_repro._run.execution import run_together
from ocar_repro._run.request import Request

ROOT = Path(__file__).parents[1]
FLEET = 8
SEEDS = range(5)
SECONDS_TO_SAVE = 10
VARIANTS: dict[str, dict[str, Any]] = {
    "ocar-exact": {"method": "ocar", "settings": {"fisher": "exact"}},
    "er-tinyimagenet": {"benchmark": "tinyimagenet", "method": "er"},
    "ocar-tinyimagenet": {"benchmark": "tinyimagenet", "method": "ocar"},
    "ocar-max-wide": {"benchmark": "cifar100-wide", "method": "ocar-max"},
}
HEAVY = ["scr", "ocm", "onpro"]  # one of them keeps a card busy
Row = tuple[str, int]  # a method or one of VARIANTS, and a seed


def priorities() -> Iterator[list[Row]]:
    """Runs that may share a fleet, most important first. The first two go alone, to be timed."""
    yield from ([(name, 0)] for name in ("ocar", "er"))
    yield [(name, seed) for seed in SEEDS[1:] for name in ("ocar", "er")]
    questions = [
        [("ocar-ace", seed) for seed in SEEDS],
        [*(("er-mkd", seed) for seed in SEEDS[:3]), ("mose", 0)],
        [("er-tinyimagenet", 0), ("ocar-tinyimagenet", 0)],
        [("ocar-max-wide", 0)],
    ]
    yield from questions
    yield [("ocar-exact", seed) for seed in SEEDS]
    yield [(name, 0) for name in HEAVY]
    asked = [row for rows in questions for row in rows]
    elsewhere = "er", "ocar", "ocar-exact", *HEAVY, "ranpac"  # the last is for pretrained networks
    for names in (METHODS, VARIANTS):
        rest = [(name, seed) for name in names if name not in elsewhere for seed in SEEDS]
        yield [row for row in rest if row not in asked]
    yield [(name, seed) for seed in SEEDS[1:] for name in HEAVY]


def config_of(row: Row, benchmark: str) -> Config:
    """The configuration of a run, which is evaluated after every batch as in the paper."""
    name, seed = row
    options: dict[str, Any] = {"benchmark": benchmark, "method": name} | VARIANTS.get(name, {})
    return configure(seed=seed, eval="every", **options)


def call(arguments: list[object], deadline: float, root: Path = ROOT) -> bool:
    """Run Python, interrupt it at the deadline, and say whether it succeeded."""
    if deadline <= time.monotonic():
        return False
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=root) as process:
        try:
            return process.wait(deadline - time.monotonic()) == 0
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            return False


def list_tests(root: Path) -> list[str]:
    """The GPU tests. pytest imports each file that it is given, so it gets only theirs."""
    files = [path for path in root.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "gpu", *sorted(files)]
    listing = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if listing.returncode:
        print(listing.stdout, listing.stderr, flush=True)
        return []
    return [line for line in listing.stdout.splitlines() if line.partition("::")[0].endswith(".py")]


def source_digest(root: Path) -> str:
    """A hash of the package and its tests."""
    files = sorted(path for top in ("ocar_repro", "tests") for path in (root / top).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def run_tests(
    results: Path, runs: Path, device: torch.device, deadline: float, root: Path = ROOT
) -> dict[str, str]:
    """Run the GPU tests that have not passed with this code and card. Returns every outcome."""
    path = results / "tests.json"
    report = runs / "tests.xml"
    record = {"format": 1, "hardware": machine.hardware(device), "versions": machine.versions()}
    record["source"] = source_digest(root)
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    before = earlier["outcomes"] if record.items() <= earlier.items() else {}
    # The report leaves out a test that was never reached, so we start from the list.
    outcomes = {n: "passed" if before.get(n) == "passed" else "not run" for n in list_tests(root)}
    report.unlink(missing_ok=True)
    if due := [name for name, outcome in outcomes.items() if outcome != "passed"]:
        call(["-m", "pytest", "-q", f"--junitxml={report}", *due], deadline, root)
    cases = ElementTree.parse(report).iterfind(".//testcase[@name]") if report.exists() else ()
    for case in cases:
        name = f"{case.get('classname', '').replace('.', '/')}.py::{case.get('name')}"
        kinds = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcomes[name] = kinds[0] if kinds else "passed"
    save_json(record | {"outcomes": outcomes}, path)
    return outcomes


def is_trusted(feature: str, outcomes: dict[str, str]) -> bool:
    """Whether there are tests with `feature` in their path or name, and all of them passed."""
    return {outcome for name, outcome in outcomes.items() if feature in name} == {"passed"}


def run_benchmarks(results: Path, graphs: bool, fleet: int, deadline: float) -> None:
    """Time our methods, and the peer libraries if they are installed, unless that is done."""
    bench = ["-m", "ocar_repro", "bench", "--classes=100", "--rounds=3", f"--fleet={fleet}"]
    commands = {"bench": bench}
    if all(map(find_spec, ["avalanche", "nngeometry", "curvlinops"])):
        commands["peers"] = ["benchmarks/speed/peers.py", "--classes=100"]
    for name, command in commands.items():
        out = results / (f"{name}.json" if graphs else f"{name}-eager.json")
        if out.exists():
            continue
        options = ["--device=cuda", f"--out={out}"]
        if graphs:
            options.append("--graphs")
        call([*command, *options], deadline)


def publish(run: Path, record: Path) -> None:
    """Copy a finished run's result and its compressed curve to the folder `record`."""
    record.mkdir(parents=True, exist_ok=True)
    (record / "curve.csv.gz").write_bytes(gzip.compress((run / "curve.csv").read_bytes(), mtime=0))
    shutil.copy(run / "result.json", record)


def run_table(
    results: Path,
    runs: Path,
    device: torch.device,
    graphs: bool,
    fleet: int,
    deadline: float,
    benchmark: str = "cifar100",
) -> list[Row]:
    """Make the missing runs until the deadline, and return those that failed."""

    def place(root: Path, row: Row) -> Path:
        name, seed = row
        folder: str = VARIANTS.get(name, {}).get("benchmark", benchmark)
        return root / folder / name / f"seed{seed}"

    def request(row: Row) -> Request:
        return Request(config_of(row, benchmark), device, out=place(runs, row), graphs=graphs)

    def is_late() -> bool:
        return time.monotonic() > deadline

    def missing(rows: list[Row]) -> list[Row]:
        return [row for row in rows if not (place(results, row) / "result.json").exists()]

    failed = []
    for group in map(missing, priorities()):
        for start in range(0, len(group), fleet):
            rows = [] if is_late() else group[start : start + fleet]
            for index, outcome in run_together(list(map(request, rows)), is_late):
                row = rows[index]
                name, seed = row
                if isinstance(outcome, Exception):
                    lacks_data = isinstance(outcome, FileNotFoundError) and name in VARIANTS
                    if not explain(outcome) or (isinstance(outcome, OSError) and not lacks_data):
                        raise outcome  # the others would meet it too
                    failed.append(row)
                    print(f"{name} seed {seed}: {explain(outcome)}", flush=True)
                else:
                    publish(place(runs, row), place(results, row))
                    print(f"{name} seed {seed}: Acc {outcome['acc']:.1f}", flush=True)
    left = sum(len(missing(group)) for group in priorities())
    print(f"{left} runs are left. The same command goes on." if left else "The table is whole.")
    return failed


def main() -> int:
    """Run the three stages, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--fleet", type=int, choices=range(1, 33), default=FLEET, metavar="N")
    options = parser.parse_args()
    seconds = 60 * options.minutes
    if choose_device().type != "cuda":
        sys.exit("make gpu needs a CUDA device, and PyTorch finds none")
    started = time.monotonic()
    device = torch.device("cuda")
    results = ROOT / "results/gpu"
    runs = ROOT / "runs/gpu"
    for folder in (results, runs):
        folder.mkdir(parents=True, exist_ok=True)
    outcomes = run_tests(results, runs, device, started + 0.3 * seconds)
    graphs = is_trusted("graph", outcomes)
    fleet = options.fleet if graphs and is_trusted("fleet", outcomes) else 1
    print(f"Tests: {dict(Counter(outcomes.values()))}. Graphs: {graphs}. Runs at once: {fleet}.")
    run_benchmarks(results, graphs, fleet, started + 0.55 * seconds)
    with machine.computing(threads=1):
        deadline = started + seconds - SECONDS_TO_SAVE
        try:
            failed = run_table(results, runs, device, graphs, fleet, deadline)
        except DeviceFailure as error:
            if fleet == 1:
                raise
            print(f"{error}. A new process now takes the runs one at a time.", flush=True)
            left = f"--minutes={(deadline - time.monotonic()) / 60}"
            os.execv(sys.executable, [sys.executable, __file__, left, "--fleet=1"])
    print("The records are in results/gpu. To see them: ocar report results/gpu --out runs/report")
    tests_failed = not outcomes or any(kind in ("failure", "error") for kind in outcomes.values())
    return 1 if failed or tests_failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(str(error))
