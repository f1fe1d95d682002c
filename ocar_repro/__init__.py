"""Online Curvature-Aware Replay, and K-FAC for any PyTorch model."""

__version__ = "0.1.0"

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._curvature.kfac import KFAC
    from ._online.learner import OnlineLearner
    from ._run.records import load_runs
    from ._run.runner import run
    from ._gpu.host import on_host
    from ._learners.losses import Step, ace_loss, distillation_loss, replay_loss
    from ._parts.augment import Views
    from ._parts.memory import Memory
    from ._parts.networks import Classifier
    from ._learners.ocar import Ocar
    from ._learners.replay import Replay, Setup

__all__ = [
    "KFAC",
    "Classifier",
    "Memory",
    "Ocar",
    "OnlineLearner",
    "Replay",
    "Setup",
    "Step",
    "Views",
    "ace_loss",
    "distillation_loss",
    "load_runs",
    "on_host",
    "replay_loss",
    "run",
]

# Loaded on first use, so that importing KFAC does not bring in the experiments.
_HOMES = {
    "KFAC": "._curvature.kfac",
    "Classifier": "._parts.networks",
    "Memory": "._parts.memory",
    "Ocar": "._learners.ocar",
    "OnlineLearner": "._online.learner",
    "Replay": "._learners.replay",
    "Setup": "._learners.replay",
    "Step": "._learners.losses",
    "Views": "._parts.augment",
    "ace_loss": "._learners.losses",
    "distillation_loss": "._learners.losses",
    "load_runs": "._run.records",
    "on_host": "._gpu.host",
    "replay_loss": "._learners.losses",
    "run": "._run.runner",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
