"""What `OnlineLearner` adds to a method's own step, and its cost over a long stream.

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
from ocar_repro._nn.networks import slim_resnet18
from ocar_repro._run import bench, machine

CPU, SHAPE = torch.device("cpu"), (32, 32, 3)


def long_stream(batches: int = 100_000) -> dict[str, dict[int, float | None]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
    learner, centres = OnlineLearner(model, passes=1, memory_size=300), torch.randn(20, 16)
    peaks, times = dict[int, float | None](), dict[int, float | None]()
    for batch in range(1, batches + 1):
        if batch % 1000 == 1:
            started = time.process_time()
        y = (torch.randint(2, (10,)) + batch // 40) % 20
        learner.observe(centres[y] + torch.randn(10, 16), y)
        if batch in (3000, 10_000, 50_000, batches):
            peaks[batch], times[batch] = machine.peak_memory_mb(), time.process_time() - started
    return {"peak_mb": peaks, "ms_a_batch": times}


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
        record = long_stream() | {"time": {m: ratios(m) for m in ("er", "ocar-max")}}
        record |= {"hardware": machine.hardware(CPU), "versions": machine.versions()}
    save_json(record, Path(sys.argv[1]))
