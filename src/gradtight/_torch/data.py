"""Private attributes of loaders."""

import copy
from typing import Any

from torch.utils.data import DataLoader

from gradtight._torch.check import alias, guarded

# The base of every DataLoader's iterator, and so the one place that sees each batch drawn.
LoaderIterator = alias("torch.utils.data.dataloader._BaseDataLoaderIter")


@guarded
def batches_yielded(iterator: Any) -> int:
    """In this pass. With persistent workers one iterator serves every pass, so its identity does not tell."""
    return int(iterator._num_yielded)


def copy_without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A plain copy would share the original's persistent workers."""
    duplicate = copy.copy(loader)
    duplicate._iterator = None
    return duplicate


def set_epoch(part: Any, epoch: int) -> None:
    """Of a loader, sampler or dataset that has an epoch."""
    if hasattr(part, "set_epoch"):
        part.set_epoch(epoch)
    if hasattr(part, "_num_iter_calls"):
        part._num_iter_calls = epoch  # Fabric's loader would overrule set_epoch with this count.
