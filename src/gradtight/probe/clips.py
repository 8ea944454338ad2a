"""Gradient clipping by the functions of `torch.nn.utils`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import GeneratorType
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import utils
from torch.utils.weak import WeakIdKeyDictionary

from gradtight._torch.compiler import uncompiled
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site, call_site


@dataclass(eq=False)
class ClipCall:
    parameters: list[Tensor]
    limit: float
    by_norm: bool
    site: Site
    norm: Tensor | None = None
    """The norm before clipping: given to `clip_grads_with_norm_`, and otherwise known once the call has returned."""
    measured: frozenset[int] = frozenset()
    """The ids of the gradients that `get_total_norm` took a given norm from."""


class ClipListener(Protocol):
    def clip_begin(self, call: ClipCall) -> None: ...

    def clip_end(self, call: ClipCall) -> None: ...


def watch_clips(hooks: Hooks, listener: ClipListener) -> None:
    running: list[ClipCall] = []
    last_measured: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def measure(tensors: Any, *_: Any, **__: Any) -> frozenset[int] | None:
        return frozenset(map(id, tensors)) if isinstance(tensors, list | tuple) and not running else None

    def measured(gradients: frozenset[int], norm: Tensor | None, _: object) -> None:
        if norm is not None:
            last_measured.clear()
            last_measured[norm] = gradients

    def begin(by_norm: bool, parameters: Any, *args: Any, **kwargs: Any) -> ClipCall | None:
        if running:  # `clip_grad_norm_` calls `clip_grads_with_norm_`
            return None
        keyword = "max_norm" if by_norm else "clip_value"
        limit = args[0] if args else kwargs[keyword]
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        call = ClipCall(tensors, float(limit), by_norm, call_site())
        given = args[1] if len(args) > 1 else kwargs.get("total_norm")
        if isinstance(given, Tensor):  # `clip_grad_norm_` has the norm's type in that place
            call.norm, call.measured = given, last_measured.get(given, frozenset())
        listener.clip_begin(call)
        running.append(call)
        return call

    def end(call: ClipCall, norm: Tensor | None, _: object) -> None:
        running.clear()
        if norm is not None:
            call.norm = norm
        listener.clip_end(call)

    for function in (utils.clip_grad_norm_, utils.clip_grads_with_norm_, utils.clip_grad_value_):
        by_norm = function is not utils.clip_grad_value_
        # Each is a `no_grad` wrapper. Changing what it wraps reaches aliases that were imported earlier.
        (cell,) = function.__closure__ or ()
        watched = hooks.wrap(cell.cell_contents, partial(begin, by_norm), end)
        hooks.replace(cell, "cell_contents", _with_a_list(watched))
    (cell,) = utils.get_total_norm.__closure__ or ()
    hooks.around(cell, "cell_contents", measure, measured)


def _with_a_list(clip: Callable[..., Any]) -> Callable[..., Any]:
    """Read an iterator of parameters once, so that both the probe and torch can see them."""

    @uncompiled
    def listed(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and not isinstance(parameters, Tensor):
            items = list(parameters)
            # torch warns of an empty generator, so it has to get the generator itself.
            if items or not isinstance(parameters, GeneratorType):
                parameters = items
        return clip(parameters, *args, **kwargs)

    return listed
