"""The points of a run at which user code can be called."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradtight.training.engine.engine import Engine
    from gradtight.training.engine.phase import Phase
    from gradtight.training.updater.core import Update


class Callback:
    """Override any of these, which are listed in the order of their calls, and pass it to `Engine(callbacks=...)`.

    A callback that has `state_dict` and `load_state_dict` is checkpointed.
    """

    def fit_start(self, engine: Engine) -> None:
        """`fit` is about to take its first step, after resuming if it did."""

    def batch_start(self, engine: Engine, batch: Any) -> None:
        """Before the first phase."""

    def after_backward(self, engine: Engine, phase: Phase) -> None:
        """`.grad` holds this rank's sum so far, not yet reduced or unscaled. Under FSDP2 it is None."""

    def before_step(self, engine: Engine, phase: Phase) -> None:
        """`.grad` holds the gradient that the optimizer is about to use. Changes to it take effect."""

    def after_step(self, engine: Engine, phase: Phase) -> None:
        """The optimizer has stepped; its scheduler has not moved yet."""

    def before_clear(self, engine: Engine, phase: Phase) -> None:
        """The last look at `.grad`. Of the three calls round a step, a skipped step makes only this one."""

    def batch_end(self, engine: Engine, batch: Any, updates: dict[str, Update]) -> None:
        """After the last phase. `engine.step_count` includes this batch."""

    def after_validation(self, engine: Engine, metrics: dict[str, float]) -> None:
        """`fit` has validated."""

    def epoch_end(self, engine: Engine, epoch: int) -> None:
        """`fit` has come to the end of the loader."""

    def after_checkpoint(self, engine: Engine, path: Path) -> None:
        """A checkpoint is complete on disk."""

    def fit_end(self, engine: Engine) -> None:
        """`fit` has taken all its steps."""
