"""Noticing a backward of the program's own whose gradient no optimizer ever uses."""

import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor

from gradtight._torch.tensors import version_of
from gradtight.errors import GradtightWarning
from gradtight.training.autograd.steps import plain_steps
from gradtight.training.discovery import describe

# Three checks span 16 updates, which is longer than another optimizer waits between its steps (a critic's is 5).
UPDATES_BETWEEN_CHECKS = 8
CHECKS_BEFORE_WARNING = 3


class StrayGradients:
    """Warns if something keeps writing to the `.grad` of an Updater's parameters, which the Updater never steps on.

    A plain optimizer's backward may pass through these parameters on its way, so any plain step starts the count anew.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._checks = 0
        self._plain_steps = plain_steps()
        self._seen: tuple[weakref.ref[Tensor], int] | None = None  # a gradient of the last check, and its version

    def check(self, parameters: Sequence[Tensor]) -> None:
        if self._checks >= CHECKS_BEFORE_WARNING:
            return
        written = {parameter: grad for parameter in parameters if (grad := parameter.grad) is not None}
        grad = next(iter(written.values()), None)
        seen = self._seen
        is_new = grad is not None and not (seen and seen[0]() is grad and seen[1] == version_of(grad))
        is_stray = (
            is_new
            and self._plain_steps == plain_steps()
            and any(each.any() for each in written.values() if not each.is_sparse)
        )
        self._checks = self._checks + 1 if is_stray else 0
        self._plain_steps = plain_steps()
        self._seen = None if grad is None else (weakref.ref(grad), version_of(grad))
        if self._checks == CHECKS_BEFORE_WARNING:
            warnings.warn(
                f"{self._owner}: a backward outside it keeps leaving gradient on {describe(list(written))}, and no "
                "optimizer steps on that. To train on that loss, hand it to minimize; if it is only for looking at, "
                "use torch.autograd.grad.",
                GradtightWarning,
                stacklevel=2,
            )
