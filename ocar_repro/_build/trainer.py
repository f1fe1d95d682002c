"""The one training path."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
from ocar_repro._nn.scaling import Scaler, fits_already, takes_any_units
from ocar_repro._build.tokens import checking_tokens


class Trainer:
    "The method of `config` on `setup`. If the network is frozen, it takes `encoder`'s features."

    def __init__(self, config: Config, setup: Setup, is_ours: bool = False) -> None:
        self.whole, self.is_ours = setup, is_ours  # of the network
        self.config, self.model, self.device = config, setup.model, setup.device
        self.shape, self.dtype = tuple(setup.memory.images.shape[1:]), setup.memory.images.dtype
        self.encoder: Encoder | None = None
        if config.extras.freeze:
            self.encoder, setup = split_encoder(setup)
        # Stored features would be left in the old units.
        is_raw = not self.encoder or isinstance(self.model.features, nn.Identity)
        if (
            is_raw
            and config.extras.standardise
            and len(self.shape) == 1
            and self.dtype.is_floating_point
        ):
            setup = replace(setup, views=copy.copy(setup.views))
            setup.views.scaler = Scaler(self.shape[0], self.dtype, self.device)
        self.setup, self.scaler = setup, setup.views.scaler
        self.learner = apply_method(config, setup)

    def encoded(self, images: Tensor) -> Tensor:
        return self.encoder(images) if self.encoder else images

    def validate(self, images: Tensor) -> Tensor:
        "`encoded(images)`, unless they hold a token that is out of range."
        if images.dtype != torch.long:
            return self.encoded(images)
        with checking_tokens(images):
            if not self.encoder:
                extract_features(self.model, images, self.whole.views.plain)
            return self.encoded(images)

    def fingerprint(self) -> Tensor | None:
        form = self.whole.views, self.shape, self.dtype, self.device
        return None if self.is_ours else fingerprint(self.model, *form)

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

    @contextmanager
    def seeded(self, moment: str) -> Iterator[None]:
        "Dropout, and a user's method, draw from the global generator. Seed it for each step."
        seed = generator_for(self.config.seed, moment).initial_seed()
        kind, others = self.device.type, [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(others, device_type=kind if others else "cuda"):
            torch.default_generator.manual_seed(seed)
            for device in others:
                module = torch.get_device_module(device)
                with module.device(device) if kind != "mps" else nullcontext():  # it has only one
                    module.manual_seed(seed)
            yield

    def observe(self, images: Tensor, labels: Tensor, batch: int) -> Tensor:
        "Learn from the `batch`-th batch. Returns whether its loss is finite, on the device."
        if scaler := self.scaler:
            if not scaler.seen and scaler.may_scale:
                scaler.may_scale = not self._is_trained(images, labels)
            scalings = scaler.scalings
            scaler.observe(images)
            if not scalings and scaler.scalings:
                self.setup.engine.forget()
        return self.step(lambda: self.learner.observe(images, labels), str(batch))

    def _is_trained(self, images: Tensor, labels: Tensor) -> bool:
        model, regresses = self.setup.model, self.setup.likelihood == "gaussian"
        with self.seeded("evaluation"):
            if regresses and fits_already(self.setup.evaluate(model, images).cpu(), labels):
                return True
            declared = self.learner.head_labels() if not regresses else None
            rows = (
                [declared.index(y) if y in declared else -1 for y in labels.tolist()]
                if declared
                else []
            )
            hits = self.setup.evaluate(model, images).argmax(1).tolist() if rows else []
            misses = sum(row not in (-1, hit) for row, hit in zip(rows, hits, strict=True))
            return (bool(rows) and misses < len(rows) / 3) or not takes_any_units(model, images)

    def restore(self, state: dict[str, Any], model_spec: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        if self.scaler and model_spec.get("scaler"):
            self.scaler.load_state_dict(model_spec["scaler"])
        elif self.scaler:  # it was trained on the raw values
            self.scaler.may_scale = False

    def step(self, learn: Callable[[], Tensor | None], moment: str) -> Tensor:
        with self.seeded(moment):
            loss = learn()
        return torch.as_tensor(0 if loss is None else loss).isfinite().all()

    def has_finite_weights(self) -> Tensor:
        weights = [w for w in self.setup.model.state_dict().values() if isinstance(w, Tensor)]
        return torch.stack([w.isfinite().all() for w in weights]).all()

    def learner_state(self) -> dict[str, Any]:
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
