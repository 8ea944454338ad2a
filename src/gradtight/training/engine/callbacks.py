"""The points of a run at which user code can be called."""

from pathlib import Path
from typing import Any

from gradtight.training.engine.phase import Phase
from gradtight.training.updater.updater import Update


class Callback:
    """Override any of these, which are listed in the order of their calls, and pass it to `Engine(callbacks=...)`.

    `engine` is the `gt.Engine` that makes the call.
    A callback that has `state_dict` and `load_state_dict` is checkpointed.
    """

    def fit_start(self, engine: Any) -> None:
        """`fit` is about to take its first step, after resuming if it did."""

    def batch_start(self, engine: Any, batch: Any) -> None:
        """Before the first phase."""

    def after_backward(self, engine: Any, phase: Phase) -> None:
        """`.grad` holds this rank's sum so far, not yet reduced or unscaled. Under FSDP2 it is None."""

    def before_step(self, engine: Any, phase: Phase) -> None:
        """`.grad` holds the gradient that the optimizer is about to use. Changes to it take effect."""

    def after_step(self, engine: Any, phase: Phase) -> None:
        """The optimizer has stepped; its scheduler has not moved yet."""

    def before_clear(self, engine: Any, phase: Phase) -> None:
        """The last look at `.grad`. Of the three calls round a step, a skipped step makes only this one."""

    def batch_end(self, engine: Any, batch: Any, updates: dict[str, Update]) -> None:
        """After the last phase. `engine.step_count` includes this batch."""

    def after_validation(self, engine: Any, metrics: dict[str, Any]) -> None:
        """`fit` has validated. `metrics` holds the numbers, and each `gt.Audio` and `gt.Image`."""

    def after_log(self, engine: Any, row: dict[str, Any]) -> None:
        """`fit` has made this row of `metrics.jsonl`, or would have with `out`."""

    def epoch_end(self, engine: Any, epoch: int) -> None:
        """`fit` has come to the end of the loader."""

    def after_checkpoint(self, engine: Any, path: Path) -> None:
        """A checkpoint is complete on disk."""

    def fit_end(self, engine: Any) -> None:
        """`fit` has taken all its steps, or `engine.stop()` has ended it."""
