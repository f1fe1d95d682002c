"""What `OnlineLearner` adds to a method's own step, and its memory over a long stream.

    python benchmarks/speed/learner_cost.py FILE

For the time, the learner and the bare method take turns on the same batches of Slim ResNet-18.
The memory is the process's peak, on a small network whose classes keep changing.
"""

import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

from ocar_repro import OnlineLearner
from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._files import save_json
from ocar_repro._parts.networks import slim_resnet18
from ocar_repro._run import bench, machine

CPU, SHAPE = torch.device("cpu"), (32, 32, 3)


def peaks(batches: int = 100_000) -> dict[int, int | None]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
    learner, centres, found = OnlineLearner(model, passes=1), torch.randn(20, 16), {}
    for batch in range(1, batches + 1):
        y = (torch.randint(2, (10,)) + batch // 40) % 20
        learner.observe(centres[y] + torch.randn(10, 16), y)
        if batch in (1000, 10_000, 50_000, batches):
            found[batch] = machine.peak_memory_mb()
    return found


def ratios(method: str, batches: int = 60) -> dict[str, float]:
    config = configure("tensors", method)
    bare = build_learner(config, SHAPE, 10, CPU, kernels=False)
    online, seconds = OnlineLearner(slim_resnet18(SHAPE, 10), method), ([], [])
    images, labels = bench.noise(10 * (batches + 20), 10, CPU)
    for batch, (x, y) in enumerate(zip(images.split(10), labels.split(10), strict=True)):
        for turn in (0, 1) if batch % 2 else (1, 0):
            started = time.perf_counter()
            (bare, online)[turn].observe(x, y)
            seconds[turn].append(time.perf_counter() - started)
    alone, wrapped = (each[20:] for each in seconds)
    paired = [outer / inner for inner, outer in zip(alone, wrapped, strict=True)]
    return {"batches": batches, "seconds": median(alone), "ratio": median(paired)}


if __name__ == "__main__":
    with machine.computing(threads=1):
        record = {"peak_mb": peaks(), "time": {m: ratios(m) for m in ("er", "ocar-max")}}
        record |= {"hardware": machine.hardware(CPU), "versions": machine.versions()}
    save_json(record, Path(sys.argv[1]))
