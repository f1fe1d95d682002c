"""Score settings of a method on the streams that chose `ocar-auto`'s constants.

    python benchmarks/auto_search.py FILE STREAM,STREAM "ocar-auto trust=0.01" "er lr=0.1" ...

Only validation data is scored, on seeds from 100 up. Rows that FILE already holds are skipped.
"""

import argparse
import csv
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn import datasets

from ocar_repro._data.datasets import Dataset
from ocar_repro._parts.metrics import average_anytime_accuracy
from ocar_repro._run.config import configure
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.runner import load_data

COLUMNS = ["stream", "seed", "method", "settings", "acc", "aaa"]


@dataclass(frozen=True)
class Stream:
    benchmark: str
    settings: dict[str, Any] = field(default_factory=dict)
    seeds: tuple[int, ...] = (100,)
    stop: int | None = None
    network: str | None = None


THREE = 100, 101, 102
FROZEN = {"freeze": True, "input_size": 128}
# A large validation share thins a stream, and only its first 500 images of a task are scored.
STREAMS = {
    "digits": Stream("digits", seeds=THREE),
    "digits-one-by-one": Stream("digits", {"batch_size": 1}),
    "digits-class-by-class": Stream("digits", {"tasks": 10}, THREE),
    "wine-unscaled": Stream("tensors", {"tasks": 3, "validation": 0.3}, THREE),
    "mnist-sixth": Stream("mnist", {"validation": 5 / 6}),
    "rotated-mnist-sixth": Stream("rotated-mnist", {"validation": 5 / 6}),
    "mnist": Stream("mnist"),
    "rotated-mnist": Stream("rotated-mnist"),
    "cifar100-first-tasks": Stream("cifar100", {"validation": 0.2}, stop=2),
    "tinyimagenet-first-task": Stream("tinyimagenet", {"passes": 1, "validation": 0.1}, stop=1),
    "cifar100-frozen": Stream("cifar100", FROZEN, network="timm:resnet18.a1_in1k"),
}


@cache
def dataset(benchmark: str) -> Dataset:
    data = datasets.load_wine(return_X_y=True) if benchmark == "tensors" else None
    return load_data(configure(benchmark, "er"), data)


def score(stream: Stream, seed: int, method: str, settings: list[str]) -> dict[str, Any]:
    fixed = [f"{key}={value}" for key, value in stream.settings.items()]
    config = configure(stream.benchmark, method, seed, "sparse", fixed + settings, stream.network)
    data, cpu = dataset(stream.benchmark), torch.device("cpu")
    experiment = Experiment(config, data, cpu, stream.stop, tested=False)
    experiment.tasks = [replace(t, validation=t.validation[:500]) for t in experiment.tasks]
    try:
        while not experiment.is_finished:
            experiment.advance()
    except FloatingPointError:
        return {"acc": 0, "aaa": 0}
    curve = experiment.curve()
    last = curve[curve["batch"] == curve["batch"].max()]["accuracy"].mean()
    return {"acc": round(last, 2), "aaa": round(average_anytime_accuracy(curve), 2)}


def spelt_out(method: str, settings: list[str]) -> str:
    values = configure("tensors", method, settings=settings).hyperparameters
    return " ".join(f"{key}={value:g}" for key, value in values.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("streams", help=", ".join(STREAMS))
    parser.add_argument("trials", nargs="+")
    options = parser.parse_args()
    if not options.out.exists():
        options.out.write_text(",".join(COLUMNS) + "\n")
    done = set(pd.read_csv(options.out)[COLUMNS[:4]].itertuples(index=False, name=None))
    for method, *settings in map(str.split, options.trials):
        for name in options.streams.split(","):
            for seed in STREAMS[name].seeds:
                if (key := (name, seed, method, spelt_out(method, settings))) not in done:
                    scores = score(STREAMS[name], seed, method, settings)
                    with options.out.open("a", newline="") as file:
                        csv.writer(file, lineterminator="\n").writerow([*key, *scores.values()])


if __name__ == "__main__":
    with computing(threads=1):
        main()
