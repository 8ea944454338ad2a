"""A copy of all that a step writes, so that a replay which went wrong can be taken back."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradtight._torch.tensors import foreach_copy_
from gradtight.training.engine.capture.trace import Trace

Copies = dict[tuple[StorageWeakRef, torch.dtype], Tensor]


class Backup:
    """Of whole storages, which need not be dense tensors. All graphs share the `copies`."""

    def __init__(self, trace: Trace, copies: Copies) -> None:
        self.buffers: list[Tensor] = []  # the floats that are no optimizer's, which a bad batch may poison
        # By whether they are on the device, and by type: one kernel then copies a whole list.
        self._lists: dict[tuple[bool, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for key, dtype in trace.written.items():
            storage = trace.lasting[key]
            whole = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
            if (key, dtype) not in copies:
                copies[key, dtype] = torch.empty_like(whole)
            originals, saved = self._lists.setdefault((trace.device.holds(whole), dtype), ([], []))
            originals.append(whole)
            saved.append(copies[key, dtype])
            if key in trace.buffers and (dtype.is_floating_point or dtype.is_complex) and whole.numel():
                self.buffers.append(whole)

    def save(self, *, on_device: bool) -> None:
        """A graph saves the device's part itself. The host has the step counts of an optimizer that is not fused."""
        for (is_on_device, _), (originals, saved) in self._lists.items():
            if is_on_device == on_device:
                foreach_copy_(saved, originals)

    def restore(self) -> None:
        for originals, saved in self._lists.values():
            foreach_copy_(originals, saved)
