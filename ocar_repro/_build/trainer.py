"""The trainer: what happens to every batch, whether a run or a user's loop brings it.

An `Experiment` adds tasks and metrics to a trainer, and an `OnlineLearner` adds input validation.
Neither trains by itself, so the same batches give the same weights in both.
"""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._benchmarks.streams import generator_for
from ocar_repro._build.adapters import grow_attributes
from ocar_repro._build.assembly import apply_method
from ocar_repro._build.config import Config
from ocar_repro._build.fingerprint import fingerprint
from ocar_repro._build.frozen import Encoder, split_encoder
from ocar_repro._build.own_network import has_finite_weights
from ocar_repro._build.own_units import scaling_mode
from ocar_repro._build.seeding import seeded
from ocar_repro._build.tokens import checking_tokens
from ocar_repro._curvature.blocks import find_blocks
from ocar_repro._data.arrays import LARGEST_UNSCALED, require_bounded
from ocar_repro._files import require_plain
from ocar_repro._methods.growth import resize_head
from ocar_repro._methods.replay import Replay
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.inference import extract_features


class Trainer:
    """The method of `config` on `setup`. If the network is frozen, it takes `encoder`'s features.

    The head's first rows may stand for `class_indices` already.
    """

    def __init__(
        self, config: Config, setup: Setup, is_ours: bool = False, class_indices: Sequence[int] = ()
    ) -> None:
        self.config = config
        self.whole = setup  # with the whole network, even if the method gets only its head
        self.is_ours = is_ours  # of the network
        self.model = setup.model
        self.device = setup.device
        self.shape = tuple(setup.memory.images.shape[1:])
        self.dtype = setup.memory.images.dtype
        self.encoder: Encoder | None = None
        takes_vectors = isinstance(self.model.features, nn.Identity) and len(self.shape) == 1
        if config.extras.freeze and not takes_vectors:
            self.encoder, setup = split_encoder(setup)
        self.setup = replace(setup, views=copy.copy(setup.views))
        self.setup.views.keep_units = config.extras.keep_units
        self.scaler = None if self.encoder else copy.deepcopy(setup.views.scaler)
        self.setup.views.scaler = self.scaler
        if self.scaler and config.extras.standardise and not config.extras.keep_units:
            with self.seeded("evaluation"):
                self.scaler.mode = scaling_mode(setup, bool(class_indices))
        self.learner = apply_method(config, self.setup)
        if class_indices:
            self.learner.declare_labels(list(class_indices))

    def encoded(self, inputs: Tensor) -> Tensor:
        "What the learner takes for `inputs`: their features, if the network is frozen."
        if self.scaler and torch.compiler.is_compiling():  # an export then takes any float type
            return inputs + self.scaler.centre.new_zeros(1)
        return self.encoder(inputs) if self.encoder else inputs

    def validate(self, inputs: Tensor) -> Tensor:
        "`encoded(inputs)`, unless they hold a token or an unscaled value that is out of range."
        if self.whole.views.scaler and not (self.scaler and self.scaler.mode == "on"):
            require_bounded(inputs, "x", LARGEST_UNSCALED)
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
            inputs = inputs.to(self.dtype)  # a run may hold them as whole numbers
            self.scaler.observe(inputs)
        with self.seeded(str(batch)), self._logged(inputs):
            loss = self.learner.observe(inputs, labels)
        return _is_finite(loss)

    def _logged(self, inputs: Tensor) -> AbstractContextManager[None]:
        "A `Replay` logs its own steps. For any other learner with a network, a batch is a step."
        log = self.setup.step_log
        if not log or isinstance(self.learner, Replay) or not self.learner.has_network:
            return nullcontext()
        plain = self.setup.views.plain
        return log.measuring(self.setup.model, lambda: (plain(inputs), None), len(inputs))

    def finish_stream(self, piece: int) -> Tensor:
        "Do a piece of the work that follows the last batch. Returns whether its loss is finite."
        with self.seeded(f"epoch {piece}"):
            loss = self.learner.finish_stream()
        return _is_finite(loss)

    def take_replays(self) -> int:
        "How many steps were replayed as CUDA graphs since the last call."
        return self.setup.engine.take_replays()

    def restore(self, state: dict[str, Any], model_spec: dict[str, Any]) -> None:
        "Go on from what `learner_state` and `model_spec` gave."
        self.learner.load_state_dict(state)
        if self.scaler and model_spec.get("scaler"):
            self.scaler.load_state_dict(model_spec["scaler"])
        elif self.scaler:  # it was trained on the raw values
            self.scaler.mode = "off"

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
