"""Settings beyond the protocol."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from ocar_repro._benchmarks.arrangement import Arrangement
from ocar_repro._limits import NonNegative, Side


ADAM_RATE = 1e-3  # a method's own default is one for SGD


@dataclass(frozen=True, kw_only=True)
class Extras(Arrangement):
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    freeze: bool = False
    reservoir: Literal["balanced", "plain"] = "balanced"
    standardise: bool = True
    input_size: Side | None = None

    def __post_init__(self) -> None:
        if self.momentum and self.optimizer == "adam":
            raise ValueError("momentum is a setting of optimizer=sgd: Adam has its own")
        unused = self.changed().keys() & {"disjoint_classes", "blurred_samples"}
        if unused and not self.blurry:
            raise ValueError(f"{min(unused)} needs blurry=true")

    def changed(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != getattr(Extras, key)}


USUAL_EXTRAS = asdict(Extras())


def with_usual_values(config: dict[str, Any]) -> dict[str, Any]:
    "A record's `config`, with what it leaves out."
    return {"network": "ours"} | USUAL_EXTRAS | config


OF_THE_OPTIMISER = {"optimizer", "momentum", "weight_decay"}


def optimiser_of(extras: Extras) -> Callable[..., torch.optim.Optimizer] | None:
    if extras.optimizer == "adam":
        return partial(torch.optim.AdamW, weight_decay=extras.weight_decay)
    sgd = partial(torch.optim.SGD, momentum=extras.momentum, weight_decay=extras.weight_decay)
    return sgd if extras.changed().keys() & OF_THE_OPTIMISER else None
