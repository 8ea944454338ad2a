"""Noticing a backward of the program's own whose gradient no optimizer ever uses."""

import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor

from gradtight.errors import GradtightWarning
from gradtight.training.autograd.steps import plain_steps
from gradtight.training.discovery import describe

# Three looks span 16 updates, which is longer than another optimizer waits between its steps (a critic's is 5).
UPDATES_BETWEEN_LOOKS = 8
LOOKS_BEFORE_WARNING = 3


class Strays:
    """A plain optimizer's backward may pass through these parameters on its way, so any plain step clears the doubt."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._looks = 0
        self._plain_steps = plain_steps()
        self._seen: tuple[weakref.ref[Tensor], int] | None = None

    def look(self, parameters: Sequence[Tensor]) -> None:
        if self._looks >= LOOKS_BEFORE_WARNING:
            return
        written = {parameter: grad for parameter in parameters if (grad := parameter.grad) is not None}
        grad = next(iter(written.values()), None)
        is_new = grad is not None and not (self._seen and self._seen[0]() is grad and self._seen[1] == grad._version)
        is_stray = (
            is_new
            and self._plain_steps == plain_steps()
            and any(each.any() for each in written.values() if not each.is_sparse)
        )
        self._looks = self._looks + 1 if is_stray else 0
        self._plain_steps = plain_steps()
        self._seen = None if grad is None else (weakref.ref(grad), grad._version)
        if self._looks == LOOKS_BEFORE_WARNING:
            warnings.warn(
                f"{self._owner}: a backward outside it keeps leaving gradient on {describe(list(written))}, and no "
                "optimizer steps on that. To train on that loss, hand it to minimize; if it is only for looking at, "
                "use torch.autograd.grad.",
                GradtightWarning,
                stacklevel=2,
            )
