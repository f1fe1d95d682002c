"""The speed benchmark of `ocar bench`: the time of one batch, as a multiple of ER's.

Clocks drift with heat and with other tenants. So the contenders take turns, a batch at a time,
and each is compared with ER in the same round. A *plain loop* is the same learner on PyTorch's own
layers and without graphs. On a GPU the clock stops only when the card has finished the batch.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._files import save_json
from ocar_repro._gpu.fleet import Steps, round_robin
from ocar_repro._gpu.precision import cuda_settings
from ocar_repro._gpu.streams import now, on_stream, own_stream
from ocar_repro._methods.replay import Replay
from ocar_repro._run.machine import versions

ROUND = 5  # batches, so that OCAR with refresh_every=5 pays for exactly one refresh in a round
_SHAPE = (32, 32, 3)
_MEAN_VALIDATION = 1312  # images scored after a batch: 125 for each task so far
_ALONE = "OCAR, evaluated"
_IN_A_FLEET = "OCAR, evaluated, in a fleet"


@dataclass(frozen=True)
class Contender:
    "A way to learn from a batch. One whose every batch is slow may take fewer `turns` a round."

    observe: Callable[[Tensor, Tensor], object]
    turns: int = ROUND


def noise(n: int, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    "A batch of `n` random images and labels. The arithmetic does not depend on their values."
    images = torch.randint(256, (n, *_SHAPE), dtype=torch.uint8)
    labels = torch.randint(classes, (n,))
    return images.to(device), labels


def mid_stream(
    method: str,
    classes: int,
    device: torch.device,
    graphs: bool = False,
    kernels: bool = True,
    **settings: Any,
) -> Replay:
    "A CIFAR-100 learner with a full replay buffer, long after its last new class."
    learner: Replay = build_learner(
        configure("cifar100", method, settings=settings),
        _SHAPE,
        100,
        device,
        graphs=graphs,
        kernels=kernels,
    )
    learner.declare_labels(list(range(classes)))
    learner.store_batch(*noise(4000, classes, device))
    state = learner.state_dict()
    if counters := state.get("preconditioner", {}).get("counters"):  # a refresh is due
        counters |= dict.fromkeys(counters.keys() - {"steps"}, 1000) | {"classes": classes}
        learner.load_state_dict(state)
    return learner


@contextmanager
def ready(device: torch.device) -> Iterator[None]:
    "The stream and the settings that a run has on `device`."
    with own_stream(device) as stream, on_stream(stream), cuda_settings():
        try:
            yield
        finally:
            gc.collect()  # the graphs go before their stream does


def our_contenders(
    classes: int, device: torch.device, graphs: bool = False
) -> dict[str, Contender]:
    "ER and OCAR in several settings, and the bare passes that any method has to make."
    gc.collect()  # earlier graphs on this stream must not be freed while the new ones run
    learner = partial(mid_stream, classes=classes, device=device, graphs=graphs)
    plain = partial(mid_stream, classes=classes, device=device, kernels=False)
    setup = learner("er").setup
    images, labels = noise(20, classes, device)
    x = setup.views.plain(images)
    y = labels.to(device)

    def bare(*_: Tensor) -> None:
        for _pass in range(setup.steps(0)):
            setup.model.zero_grad()
            F.cross_entropy(setup.model(x)[:, :classes], y).backward()

    exact = learner("ocar", fisher="exact")
    return {
        "Forward and backward": Contender(bare),
        "ER": Contender(learner("er").observe),
        "OCAR": Contender(learner("ocar").observe),
        "OCAR, every 5th batch": Contender(learner("ocar", refresh_every=ROUND).observe),
        "OCAR, exact, every batch": Contender(exact.observe, turns=1),
        "ER, plain loop": Contender(plain("er").observe),
        "OCAR, plain loop": Contender(plain("ocar").observe),
    }


def warm_up(device: torch.device) -> int:
    "How many batches are not timed. A graph is captured when its kind of batch comes again."
    return 2 * ROUND + 2 if device.type == "cuda" else 1


def race(
    contenders: Mapping[str, Contender], classes: int, rounds: int, device: torch.device
) -> list[dict[str, Any]]:
    "Each contender's seconds for a batch in each round, after warming up."

    def timed(contender: Contender) -> float:
        batch = noise(10, classes, device)
        started = now(device)
        contender.observe(*batch)
        return now(device) - started

    for contender in contenders.values():
        for _ in range(warm_up(device)):
            timed(contender)
    rows = []
    for index in trange(rounds, desc=f"{classes} classes", unit="round", disable=None):
        seconds = dict.fromkeys(contenders, 0.0)
        for turn in range(ROUND):
            for name, contender in contenders.items():
                if turn < contender.turns:
                    seconds[name] += timed(contender) / contender.turns
        rows += [
            {"classes": classes, "round": index, "name": n, "seconds": s}
            for n, s in seconds.items()
        ]
    return rows


def race_fleet(
    classes: int, rounds: int, device: torch.device, size: int, graphs: bool
) -> list[dict[str, Any]]:
    "Seconds for each batch of OCAR with `--eval every`, alone and as a share of a fleet's time."
    batches = 10 * ROUND if device.type == "cuda" else ROUND
    batch = noise(10, classes, device)
    validation = noise(_MEAN_VALIDATION, classes, device)[0]

    def steps(marks: list[float]) -> Steps:
        learner = mid_stream("ocar", classes, device, graphs)
        try:
            for index in range(-warm_up(device), batches + 1):
                if index in (0, batches) and marks is clock:
                    marks.append(now(device))
                if index < batches:
                    learner.observe(*batch)
                    learner.predict_on_device(validation)
                yield
        finally:
            learner.setup.engine.forget()

    rows = []
    for index, (name, count) in product(range(rounds), {_ALONE: 1, _IN_A_FLEET: size}.items()):
        clock: list[float] = []  # kept by the first run, whose turn starts each batch
        for _, error in round_robin([(device, steps([] if n else clock)) for n in range(count)]):
            if error:
                raise error
        seconds = (clock[1] - clock[0]) / batches / count
        rows.append(
            {"classes": classes, "round": index, "name": name, "seconds": seconds, "runs": count}
        )
    return rows


def gains(timings: list[dict[str, Any]]) -> dict[str, float]:
    "How many times faster than the plain loop, and than a run alone: medians over the rounds."
    seconds = pd.DataFrame(timings).pivot(
        index=["classes", "round"], columns="name", values="seconds"
    )
    pairs = {
        f"{name} against its plain loop": (name, f"{name}, plain loop") for name in ("ER", "OCAR")
    }
    pairs["Runs an hour in a fleet, against one alone"] = _IN_A_FLEET, _ALONE
    return {
        title: float((seconds[slow] / seconds[fast]).median())
        for title, (fast, slow) in pairs.items()
        if slow in seconds
    }


def save(
    timings: list[dict[str, Any]],
    hardware: dict[str, Any],
    path: Path,
    peers: dict[str, str] | None = None,
) -> None:
    "Write the `timings` as JSON, with the versions of our packages and of the `peers`."
    record = {
        "format": 1,
        "hardware": hardware,
        "versions": versions() | (peers or {}),
        "timings": timings,
    }
    save_json(record, path)


def summarise(timings: list[dict[str, Any]]) -> pd.DataFrame:
    "Medians over the rounds, and the range of the ratio to ER."
    table = pd.DataFrame(timings)
    er = table[table["name"] == "ER"].drop(columns="name")
    table = table.merge(er, on=["classes", "round"], suffixes=("", "_er"))
    table["ratio"] = table["seconds"] / table["seconds_er"]
    groups = table.groupby(["classes", "name"], sort=False)
    ratio = groups["ratio"]
    columns = {"ms a batch": 1000 * groups["seconds"].median(), "× ER": ratio.median()}
    return pd.DataFrame(columns | {"lowest": ratio.min(), "highest": ratio.max()})
