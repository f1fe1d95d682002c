"""Compare OCAR's cheaper curvatures with the authors', at the end of a CIFAR-100 run of `ocar`.

The weights stand still. Each curvature watches batches of the last task until the run's own
factors have faded, and then preconditions the gradients of the next five. No test image is used.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ocar_repro._build.config import configure
from ocar_repro._build.formats import read_result
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.machine import computing
from ocar_repro._run.request import load_data

WATCHED = 20
COMPARED = 5
CURVATURES = {  # the Fisher, refresh_every, and the first batch watched
    "exact, every batch": ("exact", 1, 0),
    "exact, every batch, other batches": ("exact", 1, 100),
    "probe, every batch": ("probe", 1, 0),
    "probe, every 5th": ("probe", 5, 0),
}


def directions(run: Path, fisher: str, refresh_every: int, first: int) -> Tensor:
    "A row for each compared batch: the preconditioned gradient of the convolutions and the head."
    config = configure("cifar100", "ocar", read_result(run / "result.json")["seed"])
    experiment = Experiment(config, load_data(config, None), torch.device("cpu"), tested=False)
    state = torch.load(run / "checkpoint.pt")["learner"]
    learner = experiment.learner
    model = experiment.setup.model
    ocar = learner.preconditioner
    learner.load_state_dict(state)
    ocar.kfac.fisher = fisher
    ocar.refresh_every = refresh_every
    ocar.schedule.since_refresh = 0

    def direction(batch: int, may_refresh: bool) -> Tensor:
        images, labels = (array[experiment.tasks[-1].batches[batch]] for array in experiment.train)
        model.zero_grad()
        indices = torch.tensor([learner.head_labels().index(label) for label in labels.tolist()])
        learner.compute_gradients(images, indices, first_pass=may_refresh)
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.ndim > 1])

    for batch in range(first, first + WATCHED):
        direction(batch, may_refresh=True)
    # Every curvature then meets the same replayed images and the same crops.
    learner.load_state_dict(state | {"preconditioner": ocar.state_dict()})
    return torch.stack([direction(200 + batch, may_refresh=False) for batch in range(COMPARED)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder, with its checkpoint")
    parser.add_argument("out", type=Path, help="a CSV file")
    options = parser.parse_args()
    with computing(threads=1):
        found = {name: directions(options.run, *how) for name, how in CURVATURES.items()}
    authors = found.pop("exact, every batch")
    rows = {
        name: {
            "cosine": F.cosine_similarity(ours, authors).mean().item(),
            "length": (ours.norm(dim=1) / authors.norm(dim=1)).mean().item(),
        }
        for name, ours in found.items()
    }
    pd.DataFrame(rows).T.round(3).to_csv(options.out, index_label="curvature")
