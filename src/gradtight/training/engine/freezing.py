"""Freezing the other networks while a phase's loss runs, so that no graph is built for them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradtight._torch.patching import Patch
from gradtight.training.autograd import freezing
from gradtight.training.autograd.reach import tensors_behind

# What to add to torch's complaint, where the Engine's ways are its cause.
_NOTES = {
    "does not require grad": (
        "The other Updaters' parameters are frozen while a phase's loss runs. To differentiate by them, as an "
        "unrolled GAN does, call Updater.minimize in a loop of your own."
    ),
    "leaf Variable that requires grad": "The forward's outputs are shared by the phases: clone() one to change it.",
}


class Frozen:
    """Inside a `with` block these parameters do not require gradient. `thaw` ends that, and can be repeated."""

    def __init__(self, parameters: Collection[Tensor]) -> None:
        self._parameters = parameters
        self._frozen_before = freezing.frozen_count()
        self._patch: Patch | None = None

    def __enter__(self) -> None:
        if not self._parameters:
            return
        freezing.freeze(self._parameters)
        is_patched = getattr(CheckpointFunction.apply, "func", None) is _checkpoint  # by an Engine on another thread
        if freezing.frozen_count() and not is_patched:
            self._patch = Patch(CheckpointFunction, "apply", partial(_checkpoint, CheckpointFunction.apply))
            self._patch.apply()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.thaw()
        if isinstance(error, RuntimeError):
            for complaint, note in _NOTES.items():
                if complaint in str(error):
                    error.add_note(note)

    def thaw(self) -> None:
        if self._parameters:
            freezing.thaw(self._frozen_before)
        if self._patch:
            self._patch.remove()


def _checkpoint(apply: Callable[..., Any], function: Any, *arguments: Any) -> Any:
    """A reentrant checkpoint trains nothing unless an input requires gradient, and freezing may have ended that."""
    inputs = [each for each in arguments if isinstance(each, Tensor) and each.is_floating_point()]
    if inputs and not any(each.requires_grad for each in inputs) and tensors_behind([function]):
        arguments = tuple(each.detach().requires_grad_() if each is inputs[0] else each for each in arguments)
    return apply(function, *arguments)
