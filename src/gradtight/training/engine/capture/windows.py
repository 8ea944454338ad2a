"""Accumulation windows, whose gradients pass from one batch's graph to the next and so must stay at one address."""

import copy
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from gradtight.training.autograd.backward import Gradients
from gradtight.training.updater.accumulation_buffer import AccumulationBuffer
from gradtight.training.updater.updater import Updater


class Windows:
    """One lasting tensor for each gradient that a window has held, shared by all graphs."""

    def __init__(self) -> None:
        self._homes: dict[tuple[Updater, str | None], Gradients] = {}

    def move_home(self, updater: Updater) -> None:
        for key, grads in _sums(updater.window).items():
            homes = self._homes.setdefault((updater, key), {})
            for parameter, grad in grads.items():
                if (home := homes.get(parameter)) is not grad and not grad.is_sparse:
                    if home is None or _layout(home) != _layout(grad):
                        home = homes[parameter] = torch.empty_like(grad)
                    grads[parameter] = home.copy_(grad)


def place_in(window: AccumulationBuffer) -> Hashable:
    """All that the host knows of a window."""
    if not window.calls:
        return None
    pools = [(key, repr(pool.counts), pool.unit) for key, pool in window.pools.items()]
    return window.calls, window.weight, *pools, *[tuple(map(id, grads)) for grads in _sums(window).values()]


def copy_of(window: AccumulationBuffer) -> AccumulationBuffer:
    """Round the same tensors."""
    copied = copy.copy(window)
    copied.grads = dict(window.grads)
    copied.pools = {key: replace(pool, grads=dict(pool.grads)) for key, pool in window.pools.items()}
    return copied


def _sums(window: AccumulationBuffer) -> dict[str | None, Gradients]:
    return {None: window.grads, **{key: pool.grads for key, pool in window.pools.items()}}


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype
