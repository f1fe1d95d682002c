"""Keeping an `OnlineLearner` off the global generator while other threads may use it.

Our own networks and methods have generators of their own. So the global one has to be seeded only
for a user's code that draws from it, as dropout does in training.
"""

import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from ocar_repro._build.adapters import has_own_prediction
from ocar_repro._build.seeding import draws_nothing, unseeded
from ocar_repro._build.trainer import Trainer
from ocar_repro._nn.networks import copy_of


def _network_draws(trainer: Trainer, trains: bool) -> bool:
    "Whether a user's network draws, which a copy of it is tried for."

    def run() -> None:
        network = copy_of(trainer.model, shared=trainer.model.parameters())
        inputs = torch.zeros(2, *trainer.shape, dtype=trainer.dtype, device=trainer.device)
        inputs = trainer.whole.views.plain(inputs)
        if trains and not trainer.encoder:
            network(inputs)
        network.eval()(inputs)

    with torch.no_grad():
        return not trainer.is_ours and not draws_nothing(run)


def _may_draw(trainer: Trainer, trains: bool) -> bool:
    if trainer.config.method.code and (trains or has_own_prediction(trainer.learner)):
        return True  # a user's method cannot be tried without changing it
    return _network_draws(trainer, trains)


class Draws:
    "Whether a learner may draw from the global generator, in training and in prediction."

    def __init__(self) -> None:
        self._known: dict[bool, bool] = {}  # by whether it trains

    def sparing_threads(self, trainer: Trainer, trains: bool) -> AbstractContextManager[None]:
        "A block in which `trainer` seeds nothing, unless it must or no other thread could notice."
        if threading.active_count() == 1:
            return nullcontext()
        if trains not in self._known:
            self._known[trains] = _may_draw(trainer, trains)
        return nullcontext() if self._known[trains] else unseeded()
