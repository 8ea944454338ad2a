"""Calling a network once on the inputs that it was given part by part."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradtight._torch.pytree import map_leaves, tensors_in
from gradtight._torch.unwrapping import reshard, unwrapped
from gradtight.errors import GradtightError


class Call(NamedTuple):
    """One part's call of a network."""

    arguments: Any
    size: int  # the part's number of samples
    modes: dict[nn.Module, bool]
    autocast: dict[str, Any]

    @classmethod
    def of(cls, network: nn.Module, args: Any, kwargs: Any, size: int, device: torch.device) -> Self:
        kind = device.type
        autocast = {"device_type": kind, "dtype": torch.get_autocast_dtype(kind)}
        autocast["enabled"] = torch.is_autocast_enabled(kind)
        modes = {module: module.training for module in network.modules()}
        arguments = SimpleNamespace(args=dict(enumerate(args)), kwargs=kwargs)  # a tuple could pass for the samples'
        return cls(map_leaves(_detached, arguments, partial(_is_joinable, size=size)), size, modes, autocast)


def call_joined(network: nn.Module, calls: Sequence[Call]) -> None:
    """For what it does to the network's buffers."""
    first = calls[0]
    modes = {module: module.training for module in first.modes}
    try:
        joined = _joined_arguments(calls)
        _set_modes(first.modes)
        with torch.no_grad(), torch.autocast(**first.autocast, cache_enabled=False):
            unwrapped(network)(*joined.args.values(), **joined.kwargs)
    except Exception as error:  # it is the user's network, on arguments that it has not been given before
        raise GradtightError(
            f"{type(unwrapped(network)).__name__} has buffers that learn from the data, so it must see the parts "
            f"joined again, and that failed: {error}\nUse Updater(accumulate=k) in place of microbatches."
        ) from error
    finally:
        _set_modes(modes)
        reshard([network])


def _detached(item: Any) -> Any:
    return item.detach() if isinstance(item, Tensor) else item


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, mode in modes.items():
        module.training = mode


def _joined_arguments(calls: Sequence[Call]) -> Any:
    sizes = [call.size for call in calls]
    leaves: list[list[Any]] = [[] for _ in calls]
    first, *others = (
        map_leaves(found.append, call.arguments, partial(_is_joinable, size=call.size))
        for call, found in zip(calls, leaves, strict=True)
    )
    if any(each != first for each in others):
        raise ValueError("its arguments differ between the parts in more than their tensors and samples.")
    pieces = zip(*leaves, strict=True)
    return map_leaves(lambda _: _joined(next(pieces), sizes), calls[0].arguments, partial(_is_joinable, size=sizes[0]))


def _is_joinable(item: Any, size: int) -> bool:
    """A tensor, or a list that may have a caption or a file's name for each sample."""
    if isinstance(item, Tensor | np.ndarray):
        return True
    return type(item) in (list, tuple) and len(item) == size and not tensors_in(item)


def _joined(pieces: Sequence[Any], sizes: Sequence[int]) -> Any:
    first = pieces[0]
    if isinstance(first, Tensor):
        return _joined_tensors(pieces, sizes)
    if all(piece is first for piece in pieces):
        return first
    return np.concatenate(pieces) if isinstance(first, np.ndarray) else type(first)(chain(*pieces))


def _joined_tensors(pieces: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    first = pieces[0]
    if all(piece.is_set_to(first) for piece in pieces):
        return first
    shapes = [(piece.shape, size) for piece, size in zip(pieces, sizes, strict=True)]
    has_a_row_per_sample = all(size in shape[:2] for shape, size in shapes)
    if not has_a_row_per_sample and all(torch.equal(piece, first) for piece in pieces):
        return first  # positions or a causal mask, which each part made anew
    is_time_first = all(len(shape) > 2 and shape[1] == size for shape, size in shapes) and any(
        size and shape[0] % size for shape, size in shapes
    )
    return torch.cat(list(pieces), dim=int(is_time_first))
