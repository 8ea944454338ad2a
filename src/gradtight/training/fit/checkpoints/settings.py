"""The settings that the program gave an Engine, from before a scheduler or a callback moved any."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gradtight.training.engine.ema import EMA
from gradtight.training.fit.checkpoints.encoding import is_stateful
from gradtight.training.fit.checkpoints.identity import differences
from gradtight.training.rng import global_generators, preserved

if TYPE_CHECKING:
    from gradtight.training.engine.engine import BaseEngine
    from gradtight.training.updater.updater import Updater

# A schedule that is a function is known by its values: at each early step, then at steps 0.2% apart up to 10 million.
_EARLY_STEPS = 2000
_LATER_STEPS = np.geomspace(_EARLY_STEPS, 1e7, 4000).astype(int).tolist()
_DEEPEST = 8


class Settings:
    def __init__(self, engine: "BaseEngine") -> None:
        self.groups = {name: groups_of(updater) for name, updater in engine.updaters.items()}
        self.scheduler_states = {
            name: copy.deepcopy(updater.scheduler.state_dict())
            for name, updater in engine.updaters.items()
            if is_torchs(updater.scheduler)  # Another's state may hold the optimizer.
        }
        self._step = engine.step_count
        self._general = _general(engine)
        self._schedulers = {name: plain(_state_of(updater.scheduler)) for name, updater in engine.updaters.items()}
        self._functions = {name: list(_functions(updater.scheduler)) for name, updater in engine.updaters.items()}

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


def groups_of(updater: "Updater") -> list[dict[str, Any]]:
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


def shared_differences(before: Any, now: Any, path: str) -> list[str]:
    """Keys on one side only are left out, since versions of torch add some. Milestones are keys too, and count."""
    if isinstance(before, dict) and isinstance(now, dict) and not path.endswith("milestones"):
        pairs = [(key, before[key], now[key]) for key in before if key in now]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        pairs = list(zip(range(len(now)), before, now, strict=True))
    else:
        return differences(before, now, path)
    return [each for key, old, new in pairs for each in shared_differences(old, new, f"{path}.{key}")]


def _general(engine: "BaseEngine") -> Any:
    averages = [callback.decay for callback in engine.callbacks if isinstance(callback, EMA)]
    return plain(
        {
            "engine": {"precision": engine.precision, "microbatches": engine.microbatches, "EMA decays": averages},
            "phases": {
                phase.name: {name: getattr(phase, name) for name in ("every", "start", "forward", "precision")}
                | {"position": position, "when": phase.when is not None}
                | {"updater": next(name for name, each in engine.updaters.items() if each is phase.updater)}
                for position, phase in enumerate(engine.phases)
            },
            "updaters": {name: _updater(updater) for name, updater in engine.updaters.items()},
        }
    )


def _updater(updater: "Updater") -> dict[str, Any]:
    scaler = updater.scaler
    return {
        "accumulate": updater.accumulate,
        "clip_norm": updater.clip_norm,
        "clip_value": updater.clip_value,
        "nonfinite": updater.nonfinite,
        "scheduler_interval": updater.scheduler_interval,
        "scaler": scaler and [scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()],
    }


def _state_of(scheduler: Any) -> Any:
    return scheduler.state_dict() if is_stateful(scheduler) else None


def _functions(scheduler: Any) -> Iterator[Callable[[int], Any]]:
    """Those of LambdaLR, MultiplicativeLR and CyclicLR, which their state leaves out."""
    for function in [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, "_scale_fn_custom", None)]:
        if function is not None:
            yield copy.copy(function)  # A callable object may count its calls.
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _functions(inner)


def _values_of(function: Callable[[int], Any]) -> str:
    total = 0
    # A function need not be defined after the run's last step.
    with preserved(global_generators()), suppress(Exception):
        for step in chain(range(_EARLY_STEPS), _LATER_STEPS):
            total = zlib.crc32(f"{float(function(step)):.8g} ".encode(), total)
    return f"a function with checksum {total:08x}"
