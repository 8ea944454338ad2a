"""Keeping the checkpoint of the best validation, and stopping when none is better."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from gradtight.errors import GradtightError
from gradtight.training import options
from gradtight.training.engine.callbacks import Callback

Mode = Literal["min", "max"]


class KeepBest(Callback):
    """Has `fit` save a checkpoint at each validation that is the best so far, and keep it whatever `keep` is.

    `gt.load_weights(..., best=True)` reads it. `value` and `step` are those of the best validation, or None.

    Args:
        monitor: "val/NAME", for a number that `validate` returns.
        patience: stop after this many validations in a row with no better value. The run stays stopped when it is
            started again, unless it is given more patience.
    """

    value: float | None
    step: int | None
    _to_beat: float | None  # the best of the validations that count for patience

    def __init__(self, monitor: str, mode: Mode = "min", patience: int | None = None) -> None:
        if not (isinstance(monitor, str) and monitor.startswith("val/")):
            raise GradtightError(f"KeepBest watches a number of the validation: give 'val/NAME', not {monitor!r}.")
        options.check_choice("KeepBest", "mode", mode, Mode)
        if patience is not None:
            options.check_count("KeepBest", "patience", patience)
        self.monitor, self.mode, self.patience = monitor, mode, patience
        self.start_over()

    def fit_start(self, engine: Any) -> None:
        if self.has_run_out():
            engine.stop()

    def state_dict(self) -> dict[str, Any]:
        best = {"monitor": self.monitor, "mode": self.mode, "value": self.value, "step": self.step}
        return best | {"to_beat": self._to_beat, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start_over()
        if (state.get("monitor"), state.get("mode")) == (self.monitor, self.mode):
            self.value, self.step = state["value"], state["step"]
            self._to_beat, self._waited = state["to_beat"], state["waited"]

    # The rest is for `fit`, and no part of the public API.

    def start_over(self) -> None:
        self.value = self.step = self._to_beat = None
        self._waited = 0

    def has_run_out(self) -> bool:
        return self.patience is not None and self._waited >= self.patience

    def observe(self, engine: Any, row: Mapping[str, float], *, is_regular: bool) -> None:
        """A closing validation off the schedule leaves patience alone, so that a run may be trained in pieces."""
        if self.monitor not in row:
            if self.step is not None:  # a costly number may be computed only now and then
                return
            raise GradtightError(f"KeepBest watches {self.monitor!r}, and validate gave {', '.join(row) or 'none'}.")
        value = row[self.monitor]
        if self._is_better(value, self.value):
            self.value, self.step = value, engine.step_count
        if is_regular and self._is_better(value, self._to_beat):
            self._to_beat, self._waited = value, 0
        elif is_regular:
            self._waited += 1
        if self.has_run_out():
            engine.stop()

    def _is_better(self, value: float, other: float | None) -> bool:
        if other is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < other if self.mode == "min" else value > other


def keepers_of(engine: Any) -> list[KeepBest]:
    return [each for each in engine.callbacks if isinstance(each, KeepBest)]
