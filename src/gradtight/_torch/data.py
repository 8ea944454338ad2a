"""Private attributes of loaders."""

from typing import Any

from gradtight._torch.check import alias, guarded

# The base of every DataLoader's iterator, and so the one place that sees each batch drawn.
LoaderIterator = alias("torch.utils.data.dataloader._BaseDataLoaderIter")


@guarded
def batches_yielded(iterator: Any) -> int:
    """In this pass. With persistent workers one iterator serves every pass, so its identity does not tell."""
    return int(iterator._num_yielded)
