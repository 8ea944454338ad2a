"""Freezing the other networks while a phase's loss runs, so that no graph is built for them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradtight.training.autograd.reentrant import tensors_behind

_NOTES = {
    "does not require grad": (
        "The other Updaters' parameters are frozen while a phase's loss runs. To differentiate by them, as an "
        "unrolled GAN does, call Updater.minimize in a loop of your own."
    ),
    "leaf Variable that requires grad": "The forward's outputs are shared by the phases: clone() one to change it.",
}


class Frozen:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._trainable = [parameter for parameter in parameters if parameter.requires_grad]

    def __enter__(self) -> None:
        for parameter in self._trainable:
            parameter.requires_grad = False
        CheckpointFunction.apply = _checkpoint_with_gradient  # type: ignore[method-assign]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if "apply" in vars(CheckpointFunction):
            del CheckpointFunction.apply  # it is inherited
        for parameter in self._trainable:
            parameter.requires_grad = True
        if isinstance(error, RuntimeError):
            for complaint, note in _NOTES.items():
                if complaint in str(error):
                    error.add_note(note)


def make_compiled_modules_notice_freezing() -> None:
    """Before 2.13, torch.compile keeps using a graph that it made for frozen parameters after they have thawed."""
    if torch.__version__ < "2.13":
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def _checkpoint_with_gradient(function: Any, *arguments: Any) -> Any:
    """A reentrant checkpoint trains nothing unless an input requires gradient, and freezing may have ended that."""
    inputs = [each for each in arguments if isinstance(each, Tensor) and each.is_floating_point()]
    if inputs and not any(each.requires_grad for each in inputs) and tensors_behind([function]):
        arguments = tuple(each.detach().requires_grad_() if each is inputs[0] else each for each in arguments)
    return super(CheckpointFunction, CheckpointFunction).apply(function, *arguments)
