"""Online Curvature-Aware Replay, and K-FAC for any PyTorch model."""

__version__ = "0.1.0"

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._build.device import choose_device as choose_device
    from ._curvature.kfac import KFAC as KFAC
    from ._gpu.host import on_host as on_host
    from ._learners.base import Learner as Learner, Part as Part, Predictor as Predictor
    from ._learners.losses import Step as Step, ace_loss as ace_loss
    from ._learners.losses import distillation_loss as distillation_loss, replay_loss as replay_loss
    from ._learners.parts.average import Averaged as Averaged
    from ._learners.parts.fitted import Fitted as Fitted
    from ._learners.parts.ocar import Ocar as Ocar
    from ._learners.replay import Replay as Replay
    from ._learners.setup import Setup as Setup
    from ._online.checks import check_method as check_method
    from ._online.learner import OnlineLearner as OnlineLearner
    from ._parts.augment import Views as Views
    from ._parts.memory import Memory as Memory
    from ._parts.networks import Classifier as Classifier
    from ._run.records import load_runs as load_runs
    from ._run.runner import run as run
    from .optim import OCAROptimizer as OCAROptimizer

# Loaded on first use, so that importing KFAC does not bring in the experiments.
_NAMES = {
    "._build.device": "choose_device",
    "._curvature.kfac": "KFAC",
    "._gpu.host": "on_host",
    "._learners.base": "Learner Part Predictor",
    "._learners.losses": "Step ace_loss distillation_loss replay_loss",
    "._learners.parts.average": "Averaged",
    "._learners.parts.fitted": "Fitted",
    "._learners.parts.ocar": "Ocar",
    "._learners.replay": "Replay",
    "._learners.setup": "Setup",
    "._online.checks": "check_method",
    "._online.learner": "OnlineLearner",
    "._parts.augment": "Views",
    "._parts.memory": "Memory",
    "._parts.networks": "Classifier",
    "._run.records": "load_runs",
    "._run.runner": "run",
    ".optim": "OCAROptimizer",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
