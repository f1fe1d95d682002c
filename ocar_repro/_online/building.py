"""Building an `OnlineLearner`'s trainer, once the first batch has shown the shape of the inputs."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn

from ocar_repro._build.assembly import build_setup
from ocar_repro._build.config import Config
from ocar_repro._build.own_units import float_dtype_of, has_embedding
from ocar_repro._build.trainer import Trainer
from ocar_repro._data.schema import NetworkInput, Schema
from ocar_repro._gpu.streams import on_stream, own_stream
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.engine import Engine
from ocar_repro._online.text import FromTokens, max_tokens


@dataclass(frozen=True)
class Builder:
    "Builds a learner's schema, setup and trainer from what its constructor was given."

    config: Config
    model: nn.Module | None  # the user's own, if the network was not named
    device: torch.device
    engine: Engine

    def schema(self) -> Schema:
        "The schema before any data, which knows only what the network takes."
        config = self.config
        expects = config.network.expects if config.network else {}
        image_size = config.options.get("image_size")
        network = NetworkInput(
            float_dtype=float_dtype_of(self.model),
            takes_integers=self.model is not None and has_embedding(self.model),
            image_size=image_size or config.extras.input_size or expects.get("size"),
            resizes_bytes=bool(image_size) and config.benchmark in (None, "tensors"),
            channels=expects.get("channels", 3),
            interpolation=expects.get("interpolation", "bicubic"),
            max_tokens=max_tokens(self.model),
        )
        return Schema(network)

    def setup(self, schema: Schema, outputs: int) -> Setup:
        "The network and replay buffer for inputs of `schema`. A named network gets `outputs`."
        assert schema.shape is not None and schema.dtype is not None
        config = self.config
        if model := self.model:
            outputs = 1  # the user's head is taken as it is
            if schema.is_text and config.network:
                network = replace(config.network, build=lambda _: FromTokens(model))
                config = replace(config, network=network)
        setup = build_setup(config, schema.shape, outputs, self.device, schema.dtype)
        # A batch of text is cut to its longest sample, so it has no fixed shape for a CUDA graph.
        return setup if schema.is_text else replace(setup, engine=self.engine)

    def trainer(self, setup: Setup, likelihood: str, class_indices: list[int]) -> Trainer:
        "The method on `setup`, whose head's first rows stand for `class_indices`."
        config = self.config.for_regression() if likelihood == "gaussian" else self.config
        setup = replace(setup, likelihood=likelihood)
        return Trainer(config, setup, not config.network, class_indices)


def stream_for(owner: object, engine: Engine, device: torch.device) -> torch.cuda.Stream | None:
    "A CUDA stream for as long as `owner` lives, which is given back once the graphs are freed."
    held = ExitStack()
    stream = held.enter_context(own_stream(device))

    def give_back() -> None:
        with held, on_stream(stream):
            engine.forget()

    weakref.finalize(owner, give_back).atexit = False
    return stream
