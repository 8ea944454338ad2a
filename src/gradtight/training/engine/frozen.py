"""Freezing the other networks while a phase's loss runs, so that no graph is built for them."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradtight.training.autograd import freezing
from gradtight.training.autograd.reach import tensors_behind

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NOTES = {
    "does not require grad": (
        "The other Updaters' parameters are frozen while a phase's loss runs. To differentiate by them, as an "
        "unrolled GAN does, call Updater.minimize in a loop of your own."
    ),
    "leaf Variable that requires grad": "The forward's outputs are shared by the phases: clone() one to change it.",
}


class Frozen:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = parameters

    def __enter__(self) -> None:
        self._before = _state()
        freezing.freeze(self._parameters)
        if freezing.frozen_count() and not isinstance(self._before.apply, _WithGradient):
            CheckpointFunction.apply = _WithGradient(CheckpointFunction.apply)  # type: ignore[method-assign]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _restore(self._before)
        if isinstance(error, RuntimeError):
            for complaint, note in _NOTES.items():
                if complaint in str(error):
                    error.add_note(note)


def make_compiled_modules_notice_freezing() -> None:
    """Before 2.13, torch.compile keeps using a graph that it made for frozen parameters after they have thawed."""
    if torch.__version__ < "2.13":
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def thawing_on_error(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Ctrl-C may strike inside `Frozen`'s own entry or exit, which a `with` then leaves half done."""

    @wraps(function)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        before = _state()
        try:
            return function(*arguments, **options)
        except BaseException:
            _restore(before)
            raise

    return guarded


class _State(NamedTuple):
    frozen_count: int
    apply: Any  # another library's patch, or None where it is inherited


def _state() -> _State:
    return _State(freezing.frozen_count(), vars(CheckpointFunction).get("apply"))


def _restore(state: _State) -> None:
    freezing.thaw(state.frozen_count)
    if not isinstance(vars(CheckpointFunction).get("apply"), _WithGradient):
        return
    if state.apply is None:
        del CheckpointFunction.apply
    else:
        CheckpointFunction.apply = state.apply  # type: ignore[method-assign]


class _WithGradient:
    """A reentrant checkpoint trains nothing unless an input requires gradient, and freezing may have ended that."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def __call__(self, function: Any, *arguments: Any) -> Any:
        inputs = [each for each in arguments if isinstance(each, Tensor) and each.is_floating_point()]
        if inputs and not any(each.requires_grad for each in inputs) and tensors_behind([function]):
            arguments = tuple(each.detach().requires_grad_() if each is inputs[0] else each for each in arguments)
        return self._apply(function, *arguments)
