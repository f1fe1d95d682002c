"""Online Curvature-Aware Replay, and K-FAC for any PyTorch model."""

__version__ = "0.2.0"

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._build.device import choose_device as choose_device
    from ._curvature.kfac import KFAC as KFAC
    from ._errors import UsageError as UsageError
    from ._gpu.host import on_host as on_host
    from ._methods.base import Learner as Learner
    from ._methods.base import Part as Part
    from ._methods.base import Predictor as Predictor
    from ._methods.buffer import Memory as Memory
    from ._methods.losses import Step as Step
    from ._methods.losses import ace_loss as ace_loss
    from ._methods.losses import distillation_loss as distillation_loss
    from ._methods.losses import replay_loss as replay_loss
    from ._methods.parts.ocar import Ocar as Ocar
    from ._methods.predictors.ema import Averaged as Averaged
    from ._methods.predictors.ensemble import Fitted as Fitted
    from ._methods.replay import Replay as Replay
    from ._methods.setup import Setup as Setup
    from ._methods.setup import method as method
    from ._nn.augment import Views as Views
    from ._nn.networks import Classifier as Classifier
    from ._online.checks import check_method as check_method
    from ._online.learner import OnlineLearner as OnlineLearner
    from ._report.report import report as report
    from ._run.records import load_runs as load_runs
    from ._run.runner import run as run
    from ._sweep.api import sweep as sweep
    from ._sweep.api import tune as tune
    from .optim import OCAROptimizer as OCAROptimizer

# Loaded on first use, so that importing KFAC does not bring in the experiments.
_HOMES = {
    "Averaged": "._methods.predictors.ema",
    "Classifier": "._nn.networks",
    "Fitted": "._methods.predictors.ensemble",
    "KFAC": "._curvature.kfac",
    "Learner": "._methods.base",
    "Memory": "._methods.buffer",
    "OCAROptimizer": ".optim",
    "Ocar": "._methods.parts.ocar",
    "OnlineLearner": "._online.learner",
    "Part": "._methods.base",
    "Predictor": "._methods.base",
    "Replay": "._methods.replay",
    "Setup": "._methods.setup",
    "Step": "._methods.losses",
    "UsageError": "._errors",
    "Views": "._nn.augment",
    "ace_loss": "._methods.losses",
    "check_method": "._online.checks",
    "choose_device": "._build.device",
    "distillation_loss": "._methods.losses",
    "load_runs": "._run.records",
    "method": "._methods.setup",
    "on_host": "._gpu.host",
    "replay_loss": "._methods.losses",
    "report": "._report.report",
    "run": "._run.runner",
    "sweep": "._sweep.api",
    "tune": "._sweep.api",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
