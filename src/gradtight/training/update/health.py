"""What an Updater says when its steps are skipped, or some of its parameters never learn."""

import warnings
from collections.abc import Collection, Sequence
from typing import Literal

from torch import Tensor

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.discovery import describe

NonFinite = Literal["skip", "raise", "ignore"]

MOST_SKIPS_IN_A_ROW = 50
UPDATES_BEFORE_UNREACHED_WARNING = 20


class Health:
    def __init__(self, owner: str, nonfinite: NonFinite) -> None:
        self._owner, self._nonfinite = owner, nonfinite
        self.skips = 0
        self.patience = UPDATES_BEFORE_UNREACHED_WARNING
        self._reached: set[Tensor] = set()

    def stepped(self, parameters: Sequence[Tensor], reached: Collection[Tensor]) -> None:
        self.skips = 0
        if not self.patience:
            return
        self._reached.update(reached)
        self.patience -= 1
        if not self.patience and (idle := [p for p in parameters if p.requires_grad and p not in self._reached]):
            warnings.warn(
                f"{self._owner}: no loss has reached {describe(idle)}, so they are not learning. Look for a detach() "
                "or an unused output; if it is meant, set their requires_grad to False.",
                GradtightWarning,
                stacklevel=2,
            )

    def skipped(self, loss_scale: float) -> None:
        """A gradient was not finite. Under a scale above 1 that is a scaler feeling its way, and not worth a word."""
        if loss_scale > 1 or self._nonfinite == "ignore":
            return
        self.skips += 1
        advice = "`gradtight audit` can name the operation that makes it."
        if self._nonfinite == "raise":
            raise GradtightError(f"{self._owner} has a non-finite gradient (NaN or Inf), and has not stepped. {advice}")
        if self.skips >= MOST_SKIPS_IN_A_ROW:
            raise GradtightError(
                f"{self._owner} has skipped {self.skips} steps in a row for a non-finite gradient. {advice}"
            )
        warnings.warn(
            f"{self._owner} skipped a step: its gradient is non-finite (NaN or Inf).",
            GradtightWarning,
            stacklevel=2,
        )
