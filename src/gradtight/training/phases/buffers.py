"""Putting modules' buffers back, so that every microbatch starts from the same ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


class BufferState:
    """The buffers of `networks` as they are now."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        self._networks = networks
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in dict.fromkeys(each for network in networks for each in network.modules())
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for module, name, buffer, value in self._saved:
            # Through .data, for batch norm saves its running statistics for a backward that never reads them.
            buffer.data.copy_(value)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Start from these buffers inside, and go on afterwards as if they had not been touched."""
        present = BufferState(self._networks)
        self.restore()
        try:
            yield
        finally:
            present.restore()
