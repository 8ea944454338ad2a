"""fit's options, checked before anything is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int
    out: Path | None
    resume: bool
    validate: Callable[[], Mapping[str, Any] | None] | None
    validate_every: int | None
    log_every: int
    checkpoint_every: int | None
    checkpoint_minutes: float | None
    keep: int | None
    monitor: str | Mapping[str, str] | None
    config: Mapping[str, Any] | None
    tensorboard: bool
    progress: bool

    def __post_init__(self) -> None:
        _check_count("steps", self.steps, least=0)
        _check_count("log_every", self.log_every, least=1)
        for name in ("validate_every", "checkpoint_every", "keep"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name), least=1)
        minutes = self.checkpoint_minutes
        if minutes is not None and not (isinstance(minutes, Real) and minutes >= 0):
            raise GradtightError(f"checkpoint_minutes must be None or a number from 0 up, not {minutes!r}.")
        if self.validate is not None and not callable(self.validate):
            raise GradtightError("validate must be a function that takes nothing and returns a dict of numbers.")
        for name, needed in {
            "validate_every": "validate",
            "checkpoint_every": "out",
            "tensorboard": "out",
        }.items():
            if getattr(self, name) and getattr(self, needed) is None:
                raise GradtightError(f"{name} does nothing without {needed}. Give both, or neither.")


def _check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GradtightError(f"{name} must be a whole number from {least} up, not {value!r}.")
