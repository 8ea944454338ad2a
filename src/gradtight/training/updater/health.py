"""What an Updater says when its steps are skipped, or some of its parameters never learn."""

import warnings
from collections.abc import Collection, Sequence
from typing import Literal

from torch import Tensor

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.discovery import describe, networks_of
from gradtight.training.distributed.rank_group import RankGroup
from gradtight.training.updater import buffer_guard

NonFinite = Literal["skip", "raise", "ignore"]

# A few bad batches in a row may pass. This many mean that the weights are broken, and the run only wastes its time.
MOST_SKIPS_IN_A_ROW = 50
# A branch that only some batches take, such as an expert or a rare label's head, needs a while to have its turn.
UPDATES_BEFORE_UNREACHED_WARNING = 20


class Health:
    """The counts behind those warnings and errors."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self.skips = 0  # in a row
        self.skipped_loss: Tensor | None = None  # the latest
        self.mended: list[str] = []  # the buffers that were put back since the last step
        self.patience = UPDATES_BEFORE_UNREACHED_WARNING  # the updates that are left until that warning
        self._steps_with_mending = 0
        self._knows_networks = False
        self._reached: set[Tensor] = set()

    def note_step(self, parameters: Sequence[Tensor], reached: Collection[Tensor]) -> None:
        self.skips = 0
        self._steps_with_mending = self._steps_with_mending + 1 if self.mended else 0
        if self.mended:
            self._refuse_endless_mending()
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

    def note_overflow(self, parameters: Sequence[Tensor], loss_scale: float, nonfinite: NonFinite) -> None:
        """A gradient was not finite. Under a scale above 1 that is a scaler finding its scale, which is no fault."""
        self.mended = []
        self._refuse_unguarded_buffers(parameters)
        if loss_scale > 1 or nonfinite == "ignore":
            return
        self.skips += 1
        advice = "`gradtight audit` can name the operation that makes it."
        if nonfinite == "raise":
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

    def refuse_if_all_skipped(self, group: RankGroup) -> None:
        """At the end of a run with no step. A scaler that is still finding its scale will step if the run goes on."""
        loss = self.skipped_loss
        if self.skips or any(group.all_gather(loss is not None and not loss.isfinite().item())):
            raise GradtightError(
                f"{self._owner} has trained nothing: it skipped every step for a non-finite gradient (NaN or Inf). "
                "`gradtight audit` can name the operation that makes it."
            )
        if loss is not None:
            warnings.warn(
                f"{self._owner} has not stepped yet: every step overflowed while its loss scale came down. Train for "
                "longer, or start its GradScaler at a lower scale.",
                GradtightWarning,
                stacklevel=2,
            )

    def _refuse_endless_mending(self) -> None:
        """Statistics that overflow in every step would stay as they began, however well the weights train."""
        mended, self.mended = self.mended, []
        if self._steps_with_mending >= MOST_SKIPS_IN_A_ROW:
            raise GradtightError(
                f"{self._owner}: {mended[0]} has become NaN or Inf in {self._steps_with_mending} steps in a row and "
                "was put back each time, so it is not learning. Keep it in 32 bits, or scale its module's input down."
            )

    def _refuse_unguarded_buffers(self, parameters: Sequence[Tensor]) -> None:
        """A network that runs only by its other methods has not been seen. The search is slow, so it is made once."""
        if self._knows_networks:
            return
        self._knows_networks = True
        for module in buffer_guard.expect(networks_of(parameters)):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer_guard.is_checkable(buffer) and buffer.isnan().any():
                    raise GradtightError(
                        f"{self._owner} skipped a step that has left NaN in {type(module).__name__}.{name}. It cannot "
                        "be put back, as that module ran without being called. Call it as module(x), or name its "
                        "network in Engine(modules=...)."
                    )
