"""The settings that the program gave an Engine, from before a scheduler or a callback moved any."""

import copy
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from gradtight._torch.optim import schedule_functions
from gradtight.training.engine.ema import EMA
from gradtight.training.engine.engine import BaseEngine
from gradtight.training.fit.best import keepers_of
from gradtight.training.fit.checkpoints.encoding import is_stateful
from gradtight.training.rng import global_generators, preserved
from gradtight.training.updater.updater import Updater

# A schedule that is a function is known by its values: at each early step, then at steps 0.2% apart up to 10 million.
_EARLY_STEPS = 2000
_LATER_STEPS = np.geomspace(_EARLY_STEPS, 1e7, 4000).astype(int).tolist()
_DEEPEST = 9  # Enough for schedulers within schedulers, and an end to a state that holds itself.


class Settings:
    """`groups` and `scheduler_states` can be put back in force, and `described` is for comparing."""

    def __init__(self, engine: BaseEngine) -> None:
        self.groups = {name: _groups_of(updater) for name, updater in engine.updaters.items()}
        self.scheduler_states = {
            name: copy.deepcopy(updater.scheduler.state_dict())
            for name, updater in engine.updaters.items()
            if is_torchs(updater.scheduler)  # Another's state may hold the optimizer.
        }
        self._step = engine.step_count
        self._general = _general(engine)
        self._schedulers = {name: plain(updater.scheduler) for name, updater in engine.updaters.items()}
        # Copies, as a callable object may count its calls.
        self._functions = {
            name: list(map(copy.copy, schedule_functions(updater.scheduler)))
            for name, updater in engine.updaters.items()
        }

    @cached_property
    def described(self) -> dict[str, Any]:
        """As JSON data. A resume that finds no change replaces it by the checkpoint's."""
        rates = {
            name: {
                "groups": plain(dict(enumerate(groups))),
                "scheduler": self._schedulers[name],
                "functions": [_values_of(function) for function in self._functions[name]],
            }
            for name, groups in self.groups.items()
        }
        return {"step": self._step, "general": self._general, "rates": rates}


def is_torchs(thing: Any) -> bool:
    return type(thing).__module__.startswith("torch.")


def _groups_of(updater: Updater) -> list[dict[str, Any]]:
    return [
        {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        for group in updater.optimizer.param_groups
    ]


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    """JSON data that is equal for equal settings. What is no setting, such as a function, becomes None."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist() if value.ndim == 0 else None
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if depth and isinstance(value, Mapping):
        return {str(key): plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    return plain(value.state_dict(), depth - 1) if depth and is_stateful(value) else None


def _general(engine: BaseEngine) -> Any:
    averages = [callback.decay for callback in engine.callbacks if isinstance(callback, EMA)]
    watched = {f"KeepBest of {each.monitor}": each.mode for each in keepers_of(engine)}
    return plain(
        {
            "engine": {"precision": engine.precision, "microbatches": engine.microbatches, "EMA decays": averages}
            | watched,
            "phases": {
                phase.name: {name: getattr(phase, name) for name in ("every", "start", "forward", "precision")}
                | {"position": position, "when": phase.when is not None}
                | {"updater": next(name for name, each in engine.updaters.items() if each is phase.updater)}
                for position, phase in enumerate(engine.phases)
            },
            "updaters": {name: _updater(updater) for name, updater in engine.updaters.items()},
        }
    )


def _updater(updater: Updater) -> dict[str, Any]:
    scaler = updater.scaler
    return {
        "accumulate": updater.accumulate,
        "clip_norm": _norm_limits(updater),
        "clip_value": updater.clip_value,
        "nonfinite": updater.nonfinite,
        "scheduler_interval": updater.scheduler_interval,
        "scaler": scaler and [scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()],
    }


def _norm_limits(updater: Updater) -> Any:
    """A module is known by its first parameter's place in the optimizer, which no wrapper changes."""
    if not isinstance(updater.clip_norm, Mapping):
        return updater.clip_norm
    places = {parameter: place for place, parameter in enumerate(updater.parameters())}
    return {
        f"from parameter {min(places.get(each, len(places)) for each in module.parameters())}": limit
        for module, limit in updater.clip_norm.items()
    }


def _values_of(function: Callable[[int], Any]) -> str:
    total = 0
    # A function need not be defined after the run's last step.
    with preserved(global_generators()), suppress(Exception):
        for step in chain(range(_EARLY_STEPS), _LATER_STEPS):
            total = zlib.crc32(f"{float(function(step)):.8g} ".encode(), total)
    return f"a function with checksum {total:08x}"
