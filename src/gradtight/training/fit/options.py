"""fit's options, checked before anything is written."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError
from gradtight.training.options import check_count

_NEEDS = {"validate_every": "validate", "checkpoint_every": "out", "tensorboard": "out"}


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int | None
    epochs: int | None
    start_step: int
    start_epoch: int
    out: Path | None
    resume: bool | Path
    new_settings: bool
    validate: Callable[[], Mapping[str, Any] | None] | None
    validate_every: int | None
    validate_at_start: bool
    log_every: int
    checkpoint_every: int | None
    checkpoint_minutes: float | None
    keep: int | None
    monitor: str | Mapping[str, str] | None
    config: Mapping[str, Any] | None
    tensorboard: bool
    progress: bool

    @property
    def last_step(self) -> float:
        return math.inf if self.steps is None else self.steps

    def __post_init__(self) -> None:
        self._check_length()
        check_count("fit", "log_every", self.log_every)
        for name in ("validate_every", "checkpoint_every", "keep"):
            if getattr(self, name) is not None:
                check_count("fit", name, getattr(self, name))
        for name in ("new_settings", "resume", "validate_at_start"):
            if not isinstance(value := getattr(self, name), bool | Path):
                raise GradtightError(f"fit cannot take {name}={value!r:.100}. Give True or False.")
        minutes = self.checkpoint_minutes
        if minutes is not None and not (isinstance(minutes, Real) and minutes >= 0):
            raise GradtightError(f"checkpoint_minutes must be None or a number from 0 up, not {minutes!r}.")
        if self.validate is not None and not callable(self.validate):
            raise GradtightError("validate must be a function that takes nothing and returns a dict of numbers.")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and getattr(self, needed) is None:
                raise GradtightError(f"{name} does nothing without {needed}. Give both, or neither.")

    def _check_length(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise GradtightError("fit needs the length of the whole run: give either steps or epochs.")
        for name in ("steps" if self.epochs is None else "epochs", "start_step", "start_epoch"):
            check_count("fit", name, getattr(self, name), least=0)
