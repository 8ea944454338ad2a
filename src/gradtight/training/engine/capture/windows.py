"""Accumulation windows, whose gradients pass from one batch's graph to the next and so must stay at one address."""

import copy
from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from gradtight.training.autograd.backward import Gradients
from gradtight.training.updater.accumulation_buffer import AccumulationBuffer
from gradtight.training.updater.updater import Updater


class Windows:
    """One lasting tensor for each gradient that a window has held, shared by all graphs.

    Two kinds of batch may give a gradient other strides. Each layout has its own tensor, which is never replaced.
    """

    def __init__(self) -> None:
        self._homes: dict[tuple[Updater, str | None], dict[Hashable, Tensor]] = {}

    def move_home(self, updater: Updater) -> None:
        for key, grads in _sums(updater.window).items():
            homes = self._homes.setdefault((updater, key), {})
            for parameter, grad in grads.items():
                place = _place_of(parameter, grad)
                if (home := homes.get(place)) is not grad and not grad.is_sparse:
                    if home is None:
                        home = homes[place] = grad.new_empty_strided(grad.shape, grad.stride())
                    grads[parameter] = home.copy_(grad)


def place_in(window: AccumulationBuffer) -> Hashable:
    """All that the host knows of a window."""
    if not window.calls:
        return None
    pools = [(key, repr(pool.counts), pool.unit) for key, pool in window.pools.items()]
    sums = [tuple(map(_place_of, grads, grads.values())) for grads in _sums(window).values()]
    return window.calls, window.weight, *pools, *sums


def copy_of(window: AccumulationBuffer) -> AccumulationBuffer:
    """Round the same tensors."""
    copied = copy.copy(window)
    copied.grads = dict(window.grads)
    copied.pools = {key: replace(pool, grads=dict(pool.grads)) for key, pool in window.pools.items()}
    return copied


def _sums(window: AccumulationBuffer) -> dict[str | None, Gradients]:
    return {None: window.grads, **{key: pool.grads for key, pool in window.pools.items()}}


def _place_of(parameter: Tensor, grad: Tensor) -> Hashable:
    return id(parameter), grad.shape, grad.stride(), grad.dtype
