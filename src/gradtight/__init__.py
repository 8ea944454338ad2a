"""Train with several optimizers without gradient leaks, audit any script for them, and diff two runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.in_process import audit

if TYPE_CHECKING:
    from gradtight.training.distributed.gather import gather
    from gradtight.training.engine.callbacks import Callback
    from gradtight.training.engine.ema import EMA
    from gradtight.training.engine.phase import Phase
    from gradtight.training.fit.best import KeepBest
    from gradtight.training.fit.engine import Engine
    from gradtight.training.fit.samples import Audio, Image
    from gradtight.training.fit.state.weights import load_weights
    from gradtight.training.updater.loss import Loss
    from gradtight.training.updater.updater import Update, Updater, minimize

__all__ = [
    "EMA",
    "Audio",
    "Callback",
    "Engine",
    "GradtightError",
    "GradtightWarning",
    "Image",
    "KeepBest",
    "Loss",
    "Phase",
    "Update",
    "Updater",
    "audit",
    "gather",
    "load_weights",
    "minimize",
]

# Loaded on first use, so that the command line and the audit's launcher do not import torch.
_MODULES = {
    "Audio": "training.fit.samples",
    "Callback": "training.engine.callbacks",
    "EMA": "training.engine.ema",
    "Engine": "training.fit.engine",
    "Image": "training.fit.samples",
    "KeepBest": "training.fit.best",
    "Loss": "training.updater.loss",
    "Phase": "training.engine.phase",
    "Update": "training.updater.updater",
    "Updater": "training.updater.updater",
    "gather": "training.distributed.gather",
    "load_weights": "training.fit.state.weights",
    "minimize": "training.updater.updater",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gradtight' has no attribute {name!r}")
    import_module("torch")  # first: under the launcher this starts a watcher, which needs our modules whole
    value = globals()[name] = getattr(import_module(f"gradtight.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
