"""Online Curvature-Aware Replay, and K-FAC for any PyTorch model."""

__version__ = "0.2.0"

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._build.device import choose_device as choose_device
    from ._curvature.kfac import KFAC as KFAC
    from ._gpu.host import on_host as on_host
    from ._methods.base import Learner as Learner
    from ._methods.base import Part as Part
    from ._methods.base import Predictor as Predictor
    from ._methods.buffer import Memory as Memory
    from ._methods.losses import Step as Step
    from ._methods.losses import ace_loss as ace_loss
    from ._methods.losses import distillation_loss as distillation_loss
    from ._methods.losses import replay_loss as replay_loss
    from ._methods.parts.average import Averaged as Averaged
    from ._methods.parts.fitted import Fitted as Fitted
    from ._methods.parts.ocar import Ocar as Ocar
    from ._methods.replay import Replay as Replay
    from ._methods.setup import Setup as Setup
    from ._nn.augment import Views as Views
    from ._nn.networks import Classifier as Classifier
    from ._online.checks import check_method as check_method
    from ._online.learner import OnlineLearner as OnlineLearner
    from ._run.records import load_runs as load_runs
    from ._run.runner import run as run
    from .optim import OCAROptimizer as OCAROptimizer

# Loaded on first use, so that importing KFAC does not bring in the experiments.
_NAMES = {
    "._build.device": "choose_device",
    "._curvature.kfac": "KFAC",
    "._gpu.host": "on_host",
    "._methods.base": "Learner Part Predictor",
    "._methods.losses": "Step ace_loss distillation_loss replay_loss",
    "._methods.parts.average": "Averaged",
    "._methods.parts.fitted": "Fitted",
    "._methods.parts.ocar": "Ocar",
    "._methods.replay": "Replay",
    "._methods.setup": "Setup",
    "._online.checks": "check_method",
    "._online.learner": "OnlineLearner",
    "._nn.augment": "Views",
    "._methods.buffer": "Memory",
    "._nn.networks": "Classifier",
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
