"""What happens to the modules between steps, for validation and checkpoints, and is then undone."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradtight._torch.unwrapping import buffer_broadcasts, reshard, set_buffer_broadcasts, submodules
from gradtight.training.buffers import is_writable
from gradtight.training.distributed.world import broadcast


@contextmanager
def evaluating(modules: Collection[nn.Module]) -> Iterator[None]:
    """Eval mode without gradients; afterwards each submodule has the mode that it had."""
    modes = [(module, module.training) for module in submodules(modules)]
    try:
        for module in modules:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for module in modules:
            module.train(next(mode for inner, mode in modes if inner is module))
        for module, mode in modes:
            module.training = mode


@contextmanager
def preserved_buffers(modules: Collection[nn.Module]) -> Iterator[None]:
    """Whatever forwards run inside, training cannot tell."""
    own = [(buffer, buffer.clone()) for buffer in _buffers(modules)]
    broadcasts = buffer_broadcasts(modules)
    try:
        yield
    finally:
        reshard(modules)
        set_buffer_broadcasts(modules, broadcasts)
        for buffer, value in own:
            buffer.copy_(value)


@contextmanager
def shared_buffers(modules: Collection[nn.Module]) -> Iterator[None]:
    """Every rank has rank 0's buffers, and then its own again."""
    with preserved_buffers(modules):
        share_buffers(modules)
        # They are equal now, and a forward that only some ranks run must not wait for a broadcast.
        set_buffer_broadcasts(modules, [False] * len(buffer_broadcasts(modules)))
        yield


def share_buffers(modules: Collection[nn.Module]) -> None:
    """Give every rank rank 0's buffers, as DDP does."""
    for buffer in _buffers(modules):
        broadcast(buffer)


def _buffers(modules: Collection[nn.Module]) -> list[Tensor]:
    """Those in a state dict. The others are caches, whose shapes may differ between ranks."""
    buffers = {id(buffer) for module in modules for buffer in module.buffers()}
    saved = {id(value): value for module in modules for value in module.state_dict(keep_vars=True).values()}
    return [
        value.detach()
        for key, value in saved.items()
        if key in buffers and not isinstance(value, DTensor) and is_writable(value)
    ]
