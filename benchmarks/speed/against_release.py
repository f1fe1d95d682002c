"""Time this checkout beside an earlier commit and curvlinops: against_release.py COMMIT OUT.json

Each version runs in a process of its own, and they take turns. The cases are a batch of OCAR at
100 classes, and a training step with `KFAC` alone on three networks, at one and two threads.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from io import BytesIO
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

ROOT, STEPS, DAMPING = Path(__file__).parents[2], 5, 0.01


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        attended = F.scaled_dot_product_attention(
            *self.qkv(F.layer_norm(x, x.shape[2:])).chunk(3, 2)
        )
        x = x + self.out(attended)
        return x + self.down(F.gelu(self.up(F.layer_norm(x, x.shape[2:]))))


class Transformer(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(32, 128), Block(128), Block(128), nn.Linear(128, 10))

    def forward(self, x: Tensor) -> Tensor:
        *body, head = self
        return head(nn.Sequential(*body)(x).mean(1))


def mlp() -> nn.Module:
    layers = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(*layers)


# The network, and a batch for it. Sequences come in many lengths, as they do in text.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "MLP": (mlp, lambda: torch.randn(20, 784)),
    "Transformer": (Transformer, lambda: torch.randn(20, int(torch.randint(8, 64, ())), 32)),
    "ResNet-18": (torchvision.models.resnet18, lambda: torch.randn(20, 3, 64, 64)),
}


def with_kfac(model: nn.Module, every: int) -> Callable[[Tensor, Tensor], None]:
    from ocar_repro import KFAC

    kfac, steps = KFAC(model, DAMPING), itertools.count()

    def step(x: Tensor, y: Tensor) -> None:
        logits = model(x)
        if next(steps) % every == 0:
            kfac.update(logits)
        F.cross_entropy(logits, y).backward()
        kfac.precondition()

    return step


def with_curvlinops(model: nn.Module, every: int) -> Callable[[Tensor, Tensor], None]:
    "With one Monte Carlo sample. It is spared the moving averages."
    from curvlinops import KFACInverseLinearOperator, KFACLinearOperator

    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    parameters = [p for layer in layers for p in layer.parameters()]
    options = {"check_deterministic": False, "separate_weight_and_bias": False}
    options |= {"num_per_example_loss_terms": 1}
    steps, inverse = itertools.count(), None

    def step(x: Tensor, y: Tensor) -> None:
        nonlocal inverse
        if next(steps) % every == 0:
            loss = nn.CrossEntropyLoss()
            fisher = KFACLinearOperator(model, loss, parameters, [(x, y)], num_data=20, **options)
            inverse = KFACInverseLinearOperator(fisher, DAMPING, use_heuristic_damping=True)
        F.cross_entropy(model(x), y).backward()
        inverse @ [p.grad for p in parameters]

    return step


@lru_cache(2)
def stepper(case: str, library: str, every: int) -> Callable[[], object]:
    "A function that takes one step, warmed up."
    torch.manual_seed(0)
    if case == "Split-CIFAR100":
        from ocar_repro._run import bench

        cpu, settings = torch.device("cpu"), {} if library == "er" else {"refresh_every": every}
        learner = bench.mid_stream(library, 100, cpu, **settings)

        def step() -> object:
            return learner.observe(*bench.noise(10, 100, cpu))
    else:
        network, batch = NETWORKS[case]
        model = network()
        learn = {"kfac": with_kfac, "curvlinops": with_curvlinops}[library](model, every)

        def step() -> object:
            model.zero_grad()
            return learn(batch(), torch.arange(20) % 10)

    for _ in range(every):
        step()
    return step


def seconds(case: str, library: str, every: int, threads: int, seed: int) -> float:
    "For one step, as a mean over some that hold a whole number of updates."
    from ocar_repro._run.machine import computing

    torch.set_num_threads(threads)
    step = stepper(case, library, every)
    count = {"MLP": 20 * STEPS, "ResNet-18": every}.get(case, STEPS)
    torch.manual_seed(seed)
    # A user's own loop does not have the allocator's settings that a run has.
    with computing(threads) if case == "Split-CIFAR100" else torch.enable_grad():
        if case == "Split-CIFAR100":
            step()
        started = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - started) / count


def import_from(folder: str) -> None:
    sys.path.insert(0, folder)


def race(
    now: ProcessPoolExecutor, then: ProcessPoolExecutor, rounds: int, ocar_only: bool
) -> list[dict[str, Any]]:
    ocar = {"now": (now, "ocar"), "release": (then, "ocar"), "ER": (now, "er")}
    alone = {"now": (now, "kfac"), "release": (then, "kfac"), "curvlinops": (now, "curvlinops")}
    cases = [("Split-CIFAR100", every, 1, ocar) for every in (1, 5)]
    if not ocar_only:
        cases += [(*case, alone) for case in itertools.product(NETWORKS, (1, 5), (1, 2))]
    timings = []
    for (case, every, threads, contenders), index in itertools.product(cases, range(rounds)):
        for name, (process, library) in contenders.items():
            spent = process.submit(seconds, case, library, every, threads, index).result()
            row = {"case": case, "every": every, "threads": threads, "round": index, "name": name}
            timings.append(row | {"seconds": spent})
    return timings


def main() -> None:
    from ocar_repro._run import machine

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("out", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ocar-only", action="store_true", help="leave out KFAC alone")
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, "ocar_repro"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        now, then = (
            ProcessPoolExecutor(1, get_context("spawn"), import_from, (path,))
            for path in (str(ROOT), folder)
        )
        with now, then:
            timings = race(now, then, options.rounds, options.ocar_only)
    record = {"format": 1, "release": options.commit, "versions": machine.versions()}
    record |= {"hardware": machine.hardware(torch.device("cpu")), "timings": timings}
    options.out.write_text(json.dumps(record, indent=1) + "\n")
    table = pd.DataFrame(timings).pivot_table(
        "seconds", ["case", "every", "threads"], "name", "median"
    )
    print((1000 * table).round(1).to_string())


if __name__ == "__main__":
    main()
