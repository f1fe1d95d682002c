"""Score a finished CIFAR-100 run's test images in float32 and in float16.

python benchmarks/speed/half_precision.py RUN FILE
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from ocar_repro._build.config import configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.formats import read_result
from ocar_repro._files import save_json
from ocar_repro._nn.engine import Engine
from ocar_repro._run import machine
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.request import load_data

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder, with its checkpoint")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    result, device = read_result(options.run / "result.json"), choose_device(None)
    config = configure("cifar100", result["method"], result["seed"])
    experiment = Experiment(config, load_data(config, None), device)
    learner, (images, labels), guesses = experiment.learner, experiment.test, {}
    learner.load_state_dict(torch.load(options.run / "checkpoint.pt")["learner"])
    with machine.computing(1), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name, half in {"float32": False, "float16": True}.items():
            learner.setup = replace(learner.setup, engine=Engine(half=half))
            guesses[name] = learner.predict(images)
        record = {"format": 1, "hardware": machine.hardware(device), "versions": machine.versions()}
    record |= {"method": result["method"], "seed": result["seed"], "images": len(labels)}
    record["right"] = {name: int((guess == labels).sum()) for name, guess in guesses.items()}
    record["changed"] = int((guesses["float32"] != guesses["float16"]).sum())
    save_json(record, options.out)
