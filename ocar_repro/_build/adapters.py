"""A user's object as a learner."""

from typing import Any

from torch import Tensor

from ocar_repro._methods.base import Learner
from ocar_repro._methods.growth import grow


_OPTIONAL = ["scored_at_end_only", "needs_finishing", "finish_stream", "prediction_version"]


class Adapted(Learner):
    def __init__(self, own: Any) -> None:
        self.own = own
        vars(self).update({name: getattr(own, name) for name in _OPTIONAL if hasattr(own, name)})

    def observe(self, images: Tensor, labels: Tensor) -> Any:
        return self.own.observe(images, labels)

    def predict(self, images: Tensor) -> Any:
        return self.own.predict(images)

    def state_dict(self) -> Any:
        return self.own.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own.load_state_dict(state)


def as_learner(built: object, method: str) -> Learner:
    if isinstance(built, Learner):
        return built
    if not all(hasattr(built, name) for name in Learner.__abstractmethods__):
        raise ValueError(
            f"{method} must return a Replay, or an object with observe, predict, "
            f"state_dict and load_state_dict, not {type(built).__name__}"
        )
    return Adapted(built)


def grow_attributes(learner: Learner, outputs: int) -> None:
    "A user's learner, or its loss, may keep copies of the model without saying so."
    own = learner.own if isinstance(learner, Adapted) else learner
    for owner in (own, getattr(own, "loss", None)):
        grow(getattr(owner, "__dict__", {}).values(), outputs)
