"""Time one batch of the CIFAR-100 protocol against nngeometry, curvlinops and Avalanche.

    pip install -e '.[dev]' avalanche-lib==0.6.0
    python benchmarks/speed/peers.py --out results/timing/cpu.json

The K-FAC peers sit in our own replay step, so they share its data path and its channels-last
network on PyTorch's own layers. They differ from our plain loop in the curvature alone.
They are spared the sample weights.
"""

import argparse
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from avalanche_replay import avalanche_replay
from curvlinops import KFACInverseLinearOperator, KFACLinearOperator
from nngeometry.layercollection import LayerCollection
from nngeometry.metrics import FIM, FIM_MonteCarlo
from nngeometry.object import PMatKFAC, PVector
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ocar_repro._build.device import choose_device
from ocar_repro._methods.losses import Step
from ocar_repro._run import bench, machine

DAMPING, EMA = 7.03e-4, 0.1385


class Peer:
    """The refresh schedule. A library needs the batch itself, since it runs its own pass."""

    def __init__(self, model: nn.Module, exact: bool, every: int) -> None:
        self.model, self.exact, self.every, self.batches = model, exact, every, 0
        self.layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        self.average: Any = None
        model.register_forward_pre_hook(lambda _, inputs: setattr(self, "x", inputs[0].detach()))

    def observe(self, step: Step, first_pass: bool) -> None:
        if first_pass and self.batches % self.every == 0:
            self.refresh(step.labels)
        self.batches += first_pass

    def refresh(self, labels: Tensor) -> None:
        raise NotImplementedError


class Nngeometry(Peer):
    def refresh(self, labels: Tensor) -> None:
        self.collection = LayerCollection()
        for layer in self.layers:
            self.collection.add_layer_from_model(self.model, layer)
        loader = DataLoader(TensorDataset(self.x), len(self.x), collate_fn=lambda _: [self.x])
        estimate = FIM if self.exact else FIM_MonteCarlo
        fisher = estimate(self.model, loader, PMatKFAC, layer_collection=self.collection)
        for name, factors in fisher.data.items() if self.average else ():
            for new, old in zip(factors, self.average.data[name], strict=True):
                new.lerp_(old, 1 - EMA)
        self.average, self.inverse = fisher, fisher.inverse(DAMPING)

    def precondition(self) -> None:
        layers = dict(zip(self.collection.layers, self.layers, strict=True))
        raw = {n: tuple(p.grad.contiguous() for p in m.parameters()) for n, m in layers.items()}
        solved = self.inverse.mv(PVector(self.collection, dict_repr=raw)).to_dict()
        for name, layer in layers.items():
            for parameter, gradient in zip(layer.parameters(), solved[name], strict=True):
                parameter.grad = gradient


class Curvlinops(Peer):
    def refresh(self, labels: Tensor) -> None:
        self.parameters = [p for layer in self.layers for p in layer.parameters()]
        fisher = KFACLinearOperator(
            self.model,
            nn.CrossEntropyLoss(),
            self.parameters,
            [(self.x, labels)],
            check_deterministic=False,
            seed=self.batches,
            fisher_type="type-2" if self.exact else "mc",
            num_per_example_loss_terms=1,
            separate_weight_and_bias=False,
            num_data=len(labels),
        )
        fisher.compute_kronecker_factors()
        factors = [*fisher._input_covariances.values(), *fisher._gradient_covariances.values()]
        for new, old in zip(factors, self.average or factors, strict=True):
            new.lerp_(old, 1 - EMA)
        self.average = factors
        self.inverse = KFACInverseLinearOperator(fisher, DAMPING, use_heuristic_damping=True)

    def precondition(self) -> None:
        solved = self.inverse @ [p.grad for p in self.parameters]
        for parameter, gradient in zip(self.parameters, solved, strict=True):
            parameter.grad = gradient


def on_library(
    kind: type[Peer], classes: int, device: torch.device, exact: bool, every: int
) -> bench.Contender:
    learner = bench.mid_stream("er", classes, device, kernels=False, lr=DAMPING)
    model = learner.setup.model
    model.head = nn.Linear(model.head.in_features, classes).to(
        device
    )  # no passes for unseen classes
    learner.preconditioner = kind(model, exact, every)
    return bench.Contender(learner.observe, turns=every)


def contenders(
    classes: int, rounds: int, device: torch.device, graphs: bool
) -> dict[str, bench.Contender]:
    ours = bench.our_contenders(classes, device, graphs)
    everyone = {name: ours[name] for name in ("ER", "OCAR", "ER, plain loop")}
    for name, settings, turns in [
        ("exact, every batch", {"fisher": "exact"}, 1),
        ("Monte Carlo, every batch", {}, 1),
        ("Monte Carlo, every 5th", {"refresh_every": bench.ROUND}, bench.ROUND),
    ]:
        plain = bench.mid_stream("ocar", classes, device, kernels=False, **settings)
        everyone[f"ours, {name}"] = bench.Contender(plain.observe, turns)
    for kind in (Nngeometry, Curvlinops):
        name, peer = kind.__name__.lower(), partial(on_library, kind, classes, device)
        everyone[f"{name}, exact, every batch"] = peer(exact=True, every=1)
        everyone[f"{name}, Monte Carlo, every batch"] = peer(exact=False, every=1)
        everyone[f"{name}, Monte Carlo, every 5th"] = peer(exact=False, every=bench.ROUND)
    batches = bench.warm_up(device) + rounds * bench.ROUND
    everyone["ER on Avalanche"] = avalanche_replay(classes, batches, device)
    return everyone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--classes", type=int, nargs="+", default=[5, 100])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device")
    parser.add_argument("--graphs", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    timings, device = [], choose_device(options.device)
    with machine.computing(options.threads), bench.ready(device):
        for classes in options.classes:
            everyone = contenders(classes, options.rounds, device, options.graphs)
            timings += bench.race(everyone, classes, options.rounds, device)
            del everyone
        hardware = machine.hardware(device)
    peers = ("nngeometry", "curvlinops-for-pytorch", "avalanche-lib")
    bench.save(timings, hardware, options.out, {name: version(name) for name in peers})
    print(bench.summarise(timings).round(2).to_string())


if __name__ == "__main__":
    main()
