"""The trainer: what happens to every batch, whether a run or a user's loop brings it.

An `Experiment` adds tasks and metrics to a trainer, and an `OnlineLearner` adds input validation.
Neither trains by itself, so the same batches give the same weights in both.
"""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build.adapters import grow_attributes
from ocar_repro._build.assembly import apply_method
from ocar_repro._build.config import Config
from ocar_repro._build.fingerprint import fingerprint
from ocar_repro._build.frozen import Encoder, split_encoder
from ocar_repro._curvature.blocks import find_blocks
from ocar_repro._benchmarks.streams import generator_for
from ocar_repro._files import require_plain
from ocar_repro._methods.growth import resize_head
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.inference import extract_features
from ocar_repro._build.seeding import seeded
from ocar_repro._build.own_network import has_finite_weights
from ocar_repro._nn.scaling import Scaler, fits_already, takes_any_units
from ocar_repro._build.tokens import checking_tokens


class Trainer:
    "The method of `config` on `setup`. If the network is frozen, it takes `encoder`'s features."

    def __init__(self, config: Config, setup: Setup, is_ours: bool = False) -> None:
        self.config = config
        self.whole = setup  # with the whole network, even if the method gets only its head
        self.is_ours = is_ours  # of the network
        self.model = setup.model
        self.device = setup.device
        self.shape = tuple(setup.memory.images.shape[1:])
        self.dtype = setup.memory.images.dtype
        self.encoder: Encoder | None = None
        if config.extras.freeze:
            self.encoder, setup = split_encoder(setup)
        # Rescaling an encoder's inputs would leave the stored features at the old scale.
        is_raw = not self.encoder or isinstance(self.model.features, nn.Identity)
        is_vector = len(self.shape) == 1 and self.dtype.is_floating_point
        if config.extras.standardise and is_raw and is_vector:
            setup = replace(setup, views=copy.copy(setup.views))
            setup.views.scaler = Scaler(self.shape[0], self.dtype, self.device)
        self.setup = setup
        self.scaler = setup.views.scaler
        self.learner = apply_method(config, setup)

    def encoded(self, inputs: Tensor) -> Tensor:
        "What the learner takes for `inputs`: their features, if the network is frozen."
        return self.encoder(inputs) if self.encoder else inputs

    def validate(self, inputs: Tensor) -> Tensor:
        "`encoded(inputs)`, unless they hold a token that is out of range."
        if inputs.dtype != torch.long:
            return self.encoded(inputs)
        with checking_tokens(inputs):
            if not self.encoder:
                extract_features(self.model, inputs, self.whole.views.plain)
            return self.encoded(inputs)

    def fingerprint(self) -> Tensor | None:
        "The fingerprint of a user's network. Ours follow from the configuration, and need none."
        if self.is_ours:
            return None
        return fingerprint(self.model, self.whole.views, self.shape, self.dtype, self.device)

    def layers_without_curvature(self) -> list[str] | None:
        "The weights that K-FAC does not cover, if the method uses it."
        if "kfac" not in (self.learner.state_dict().get("preconditioner") or {}):
            return None
        model = self.setup.model
        covered = {p for block in find_blocks(model).values() for p in block.parameters}
        weights = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        return [
            name.removeprefix("features.") for name, p in weights if p.ndim > 1 and p not in covered
        ]

    def grow_head(self, outputs: int, holder: nn.Module | None) -> None:
        "Give the head this many `outputs`. The `holder` is a user's module that shares it."
        resize_head(self.model.head, outputs, holder)
        self.learner.grow_head(outputs)
        if self.config.method.code:
            grow_attributes(self.learner, outputs)

    def seeded(self, moment: str) -> AbstractContextManager[None]:
        "A block whose random draws depend only on the seed and the `moment`."
        return seeded(generator_for(self.config.seed, moment).initial_seed(), self.device)

    def observe(self, inputs: Tensor, labels: Tensor, batch: int) -> Tensor:
        "Learn from the `batch`-th batch. Returns whether its loss is finite, on the device."
        if self.scaler:
            self._update_scaler(self.scaler, inputs, labels)
        with self.seeded(str(batch)):
            loss = self.learner.observe(inputs, labels)
        return _is_finite(loss)

    def finish_stream(self, piece: int) -> Tensor:
        "Do a piece of the work that follows the last batch. Returns whether its loss is finite."
        with self.seeded(f"epoch {piece}"):
            loss = self.learner.finish_stream()
        return _is_finite(loss)

    def take_replays(self) -> int:
        "How many steps were replayed as CUDA graphs since the last call."
        return self.setup.engine.take_replays()

    def _update_scaler(self, scaler: Scaler, inputs: Tensor, labels: Tensor) -> None:
        if not scaler.seen and scaler.may_scale:
            scaler.may_scale = not self._is_trained(inputs, labels)
        was_scaling = bool(scaler.scalings)
        scaler.observe(inputs)
        if scaler.scalings and not was_scaling:  # the graphs were captured without the scaling
            self.setup.engine.forget()

    def _is_trained(self, inputs: Tensor, labels: Tensor) -> bool:
        "Whether the network seems made for unscaled features, judging by the first batch."
        model = self.setup.model
        with self.seeded("evaluation"):
            if self.setup.likelihood == "gaussian":
                fits = fits_already(self.setup.evaluate(model, inputs).cpu(), labels)
            else:
                fits = self._classifies_already(inputs, labels)
            return fits or not takes_any_units(model, inputs)

    def _classifies_already(self, inputs: Tensor, labels: Tensor) -> bool:
        "Whether under a third of the batch has a declared label and is classified wrongly."
        declared = self.learner.head_labels()
        if not declared or not len(labels):
            return False
        guesses = self.setup.evaluate(self.setup.model, inputs).argmax(1).tolist()
        misses = sum(
            label in declared and declared.index(label) != guess
            for label, guess in zip(labels.tolist(), guesses, strict=True)
        )
        return misses < len(labels) / 3

    def restore(self, state: dict[str, Any], model_spec: dict[str, Any]) -> None:
        "Go on from what `learner_state` and `model_spec` gave."
        self.learner.load_state_dict(state)
        if self.scaler and model_spec.get("scaler"):
            self.scaler.load_state_dict(model_spec["scaler"])
        elif self.scaler:  # it was trained on the raw values
            self.scaler.may_scale = False

    def has_finite_weights(self) -> Tensor:
        "Whether the network is free of NaN and infinity. The answer stays on the device."
        return has_finite_weights(self.setup.model)

    def learner_state(self) -> dict[str, Any]:
        "The learner's `state_dict`, unless it holds something that could not be loaded again."
        state: dict[str, Any] = self.learner.state_dict()
        require_plain(state, "the learner's state_dict()")
        return state

    def model_spec(self) -> dict[str, Any]:
        "What it takes, beside the configuration, to build this trainer again without its data."
        network = self.config.network
        return {
            "shape": list(self.shape),
            "dtype": str(self.dtype).removeprefix("torch."),
            "outputs": self.model.head.out_features,
            "expects": network.expects if network else {},
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "fingerprint": self.fingerprint(),
            "frozen": self.model.state_dict() if self.encoder else None,
        }


def _is_finite(loss: Tensor | None) -> Tensor:
    return torch.as_tensor(0 if loss is None else loss).isfinite().all()
