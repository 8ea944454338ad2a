"""Putting modules' buffers back, so that every microbatch starts from the same ones."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradtight.errors import GradtightWarning
from gradtight.training.discovery import live_modules
from gradtight.training.unwrapping import submodules


class BufferState:
    """The buffers of `networks` as they are now."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        self._places = [
            (module, name, buffer)
            for module in submodules(networks)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if is_writable(buffer)
        ]
        self._values = {buffer: buffer.detach().clone() for _, _, buffer in self._places}

    def restore(self) -> None:
        for module, name, buffer in self._unchanged_in_shape():
            # Through .data, for batch norm saves its running statistics for a backward that never reads them.
            buffer.data.copy_(self._values[buffer])
            setattr(module, name, buffer)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Work on copies of these buffers inside, which a graph may go on holding. The present ones are not touched."""
        copies = {buffer: value.clone() for buffer, value in self._values.items()}
        places = self._unchanged_in_shape()
        present = [getattr(module, name) for module, name, _ in places]
        for module, name, buffer in places:
            setattr(module, name, copies[buffer])
        try:
            yield
        finally:
            for (module, name, _), buffer in zip(places, present, strict=True):
                setattr(module, name, buffer)

    def _unchanged_in_shape(self) -> list[tuple[nn.Module, str, Tensor]]:
        """A buffer that has grown is a cache, and its module remembers the new size in a way that cannot be undone."""
        return [
            (module, name, buffer)
            for module, name, buffer in self._places
            if getattr(getattr(module, name), "shape", None) == self._values[buffer].shape
        ]


@contextmanager
def warning_of_other_buffers(networks: Sequence[nn.Module]) -> Iterator[None]:
    """Warn if the block moves the buffers of a module outside `networks`, which nothing would put back."""
    others = set(live_modules()).difference(submodules(networks))
    before = {module: _versions(module) for module in others if module.training}
    yield
    if moved := sorted({type(module).__name__ for module, versions in before.items() if _versions(module) != versions}):
        warnings.warn(
            f"The buffers of {', '.join(moved)} move with each microbatch, and so more often than for the whole "
            "batch. Name that network in Engine(modules=...).",
            GradtightWarning,
            stacklevel=3,
        )


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    buffers = (each for each in module.buffers(recurse=False) if is_writable(each) and not each.is_inference())
    return [(id(buffer), buffer._version) for buffer in buffers]  # no public name


def is_writable(buffer: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and 0 not in buffer.stride()
