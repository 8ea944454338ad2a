"""The closure for an optimizer that evaluates the loss itself, as LBFGS and SAM do."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.dtensors import local
from gradtight.training.updater.accumulator import Tally
from gradtight.training.updater.core import Core
from gradtight.training.updater.stepper import show


class Closure:
    """Leaves the gradient at the present weights in `.grad`, and returns the loss.

    Most optimizers begin by asking for the loss where they stand, and that is at hand. SAM moves the weights first.
    """

    def __init__(self, core: Core, first: Tally, share: int, evaluate: Callable[[], Tally]) -> None:
        self._core, self._share, self._evaluate = core, share, evaluate
        self._at_hand: Tally | None = first
        self._marks: list[tuple[object, Tensor]] = []

    def begin(self) -> None:
        """The optimizer is about to step."""
        self._marks = self._present_marks()

    def __call__(self) -> Tensor:
        layout = self._core.layout
        tally, self._at_hand = self._at_hand, None
        if tally is None or any(layout.group.all_gather(self._has_moved())):
            self._refuse_if_inexact()
            with torch.enable_grad():
                tally = self._evaluate()
            show(layout.parameters, layout.reduce(tally.gradients(self._share)[0]))
        return tally.loss_over_ranks(self._share)

    def _present_marks(self) -> list[tuple[object, Tensor]]:
        """Of the weights and their gradients. A change through `.data` leaves the version alone, but not the sum."""
        parameters = self._core.layout.parameters
        tensors = [*parameters, *(each.grad for each in parameters if each.grad is not None)]
        with torch.no_grad():
            return [((id(each), each._version), local(each).sum()) for each in tensors]  # no public name

    def _has_moved(self) -> bool:
        (names, sums), (old_names, old_sums) = (
            zip(*each, strict=True) for each in (self._present_marks(), self._marks)
        )
        if names != old_names:
            return True
        device = sums[0].device
        now, then = (torch.stack([each.to(device) for each in group]).nan_to_num() for group in (sums, old_sums))
        return not torch.equal(now, then)

    def _refuse_if_inexact(self) -> None:
        core, stepper = self._core, self._core.stepper
        if core.accumulate > 1 or stepper.clip_norm or stepper.clip_value or core.host.scaler is not None:
            raise GradtightError(
                f"{core.owner} evaluates its loss anew in the middle of a step, which rules out accumulate, clipping "
                "and fp16. Leave them out; Engine(microbatches=k) saves the memory instead."
            )
