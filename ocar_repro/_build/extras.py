"""Settings that depart from the paper's protocol, the optimiser among them.

A record lists one of these only if it is changed, so that the same run has the same configuration
in every version. If a method has a hyperparameter of the same name, the setting goes to the method.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from ocar_repro._benchmarks.arrangement import Arrangement
from ocar_repro._errors import UsageError
from ocar_repro._limits import NonNegative, Positive, Side

ADAM_RATE = 1e-3  # a method's own default is one for SGD


@dataclass(frozen=True, kw_only=True)
class Extras(Arrangement):
    "The optional settings. Their defaults are the paper's protocol."

    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    freeze: bool = False
    reservoir: Literal["balanced", "plain"] = "balanced"
    standardise: bool = True
    keep_units: bool = False
    input_size: Side | None = None
    memory_mb: Positive | None = None
    online_accuracy: bool = False

    def __post_init__(self) -> None:
        if self.momentum and self.optimizer == "adam":
            raise UsageError("momentum is a setting of optimizer=sgd: Adam has its own")
        unused = self.changed().keys() & {"disjoint_classes", "blurred_samples"}
        if unused and not self.blurry:
            raise UsageError(f"{min(unused)} needs blurry=true")

    @property
    def is_harder(self) -> bool:
        "Whether the stream has wrong labels, a long tail or late labels."
        return bool(self.label_noise or self.imbalance > 1 or self.label_delay)

    def changed(self) -> dict[str, Any]:
        "The settings that differ from their defaults."
        return {key: value for key, value in asdict(self).items() if value != getattr(Extras, key)}


USUAL_EXTRAS = asdict(Extras())


def with_usual_values(config: dict[str, Any]) -> dict[str, Any]:
    "A record's `config`, with what it leaves out."
    return {"network": "ours"} | USUAL_EXTRAS | config


OF_THE_OPTIMISER = {"optimizer", "momentum", "weight_decay"}


def optimiser_of(extras: Extras) -> Callable[..., torch.optim.Optimizer] | None:
    """What makes the optimiser, or None for plain SGD.

    It takes the gradient as the method leaves it, so after any preconditioner. Weight decay is
    added after that too, and Adam's is decoupled, as in AdamW. These optimisers keep counts on the
    host, so their steps are not replayed as graphs.
    """
    if extras.optimizer == "adam":
        return partial(torch.optim.AdamW, weight_decay=extras.weight_decay)
    if extras.changed().keys() & OF_THE_OPTIMISER:
        return partial(torch.optim.SGD, momentum=extras.momentum, weight_decay=extras.weight_decay)
    return None
