"""A copy of modules' buffers, and putting it back.

It reads `_modules` and `_buffers`, because `modules()` and `named_buffers()` take as long as a small network's forward.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Saved(NamedTuple):
    """One buffer. It and its value are None where a module has registered it and not yet filled it."""

    module: "weakref.ref[nn.Module]"  # a copy that nobody comes back for must not keep a network alive
    name: str
    buffer: Tensor | None
    value: Tensor | None

    def present(self) -> Tensor | None:
        module = self.module()
        return module._buffers[self.name] if module is not None and self.name in module._buffers else None

    def has_its_shape(self) -> bool:
        """A buffer that has grown is a cache, and its module remembers the new size in a way that cannot be undone."""
        present = self.present()
        return present is not None and self.value is not None and present.shape == self.value.shape

    def has_moved(self) -> bool:
        present = self.present()
        if present is None or self.value is None or present.shape != self.value.shape:
            return False
        return not torch.equal(present, self.value) and not _is_same(present, self.value).all()

    def restore(self) -> None:
        if self.buffer is not None and self.value is not None:
            # Through .data, for batch norm saves its running statistics for a backward that never reads them.
            self.buffer.data.copy_(self.value)
        self.bind(self.buffer)

    def bind(self, buffer: Tensor | None) -> None:
        if (module := self.module()) is not None:
            module._buffers[self.name] = buffer


def save(modules: Iterable[nn.Module]) -> list[Saved]:
    """The modules' own buffers as they are now."""
    saved = []
    for module in modules:
        reference = weakref.ref(module)
        for name, buffer in module._buffers.items():
            if buffer is None:
                saved.append(Saved(reference, name, None, None))
            elif is_writable(buffer):
                value = buffer.detach().clone() if buffer.requires_grad else buffer.clone()
                saved.append(Saved(reference, name, buffer, value))
    return saved


def restore(saved: Iterable[Saved]) -> None:
    for each in saved:
        if each.has_its_shape():
            each.restore()


@contextmanager
def replayed(saved: Iterable[Saved]) -> Iterator[None]:
    """Work on copies of the saved buffers inside, which a graph may go on holding. The present ones are not touched."""
    places = [(each, each.present()) for each in saved if each.has_its_shape()]
    copies = {each.buffer: each.value.clone() for each, _ in places if each.value is not None}
    try:
        for each, _ in places:
            each.bind(copies[each.buffer])
        yield
    finally:
        for each, present in places:
            each.bind(present)


def modules_with_buffers(network: nn.Module) -> list[nn.Module]:
    modules, seen = [network], {id(network)}
    for module in modules:  # it grows as the walk goes on
        for _, child in module._modules.items():  # a scripted module's has no values()
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [module for module in modules if module._buffers]


def is_writable(buffer: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and 0 not in buffer.stride()


def _is_same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
