"""Adapting what a method returns to the `Learner` interface.

This is the one place that asks an object what it can do. It is asked once, when it is built, and
from then on it is a `Learner` like ours.
"""

from typing import Any

from torch import Tensor

from ocar_repro._errors import UsageError
from ocar_repro._methods.base import Learner
from ocar_repro._methods.growth import grow
from ocar_repro._methods.replay import Replay

_OPTIONAL = ["scored_at_end_only", "needs_finishing", "finish_stream", "prediction_version"]


class Adapted(Learner):
    "An adapter for any object with a learner's four methods. It uses the optional ones too."

    def __init__(self, own: Any) -> None:
        self.own = own
        for name in _OPTIONAL:
            if hasattr(own, name):
                setattr(self, name, getattr(own, name))

    def observe(self, images: Tensor, labels: Tensor) -> Any:
        return self.own.observe(images, labels)

    def predict(self, images: Tensor) -> Any:
        return self.own.predict(images)

    def state_dict(self) -> Any:
        return self.own.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own.load_state_dict(state)


def _overridden_methods(learner: Replay) -> frozenset[str]:
    "Of the methods that `Replay` takes a short cut around, those that `learner` has replaced."
    names = {
        name
        for name in ("update_weights", "state_dict")
        if getattr(type(learner), name) is not getattr(Replay, name)
    }
    for name in ("predict", "run_on_device"):  # these may also be set on the instance
        if getattr(getattr(learner, name), "__func__", None) is not getattr(Replay, name):
            names.add(name)
    return frozenset(names)


def as_learner(built: object, method: str) -> Learner:
    "The `Learner` for what the method of this name has `built`."
    if isinstance(built, Replay):
        built.overridden_methods = _overridden_methods(built)
    if isinstance(built, Learner):
        return built
    if not all(hasattr(built, name) for name in Learner.__abstractmethods__):
        raise UsageError(
            f"{method} must return a Replay, or an object with observe, predict, "
            f"state_dict and load_state_dict, not {type(built).__name__}"
        )
    return Adapted(built)


def has_own_prediction(learner: Learner) -> bool:
    "Whether predicting runs code of a user's method."
    if not isinstance(learner, Replay):
        return True
    code: list[Any] = [learner.predict, learner.predict_on_device, learner.class_scores]
    code += [learner.evaluate_network, learner.finish_stream]
    if learner._predictor:
        code.append(learner._predictor.scores)
    return not all(str(getattr(f, "__module__", "")).startswith("ocar_repro.") for f in code)


def grow_attributes(learner: Learner, outputs: int) -> None:
    "Grow the heads of the model's copies that a user's learner, or its loss, has not declared."
    own = learner.own if isinstance(learner, Adapted) else learner
    for owner in (own, getattr(own, "loss", None)):
        grow(getattr(owner, "__dict__", {}).values(), outputs)
