"""Telling whether a batch is the same as before."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradtight.training.checkpoints.tensors import bytes_of


def fingerprint(batch: Any, total: int = 0) -> int:
    """A checksum of the numbers in a batch. Its text is left out: paths change between machines."""
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and not batch.is_nested:
        return zlib.crc32(bytes_of(batch), total)
    if isinstance(batch, np.ndarray | np.number | int | float) and np.asarray(batch).dtype.kind in "biufc":
        return zlib.crc32(np.asarray(batch).tobytes(), total)
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            total = fingerprint(item, total)
    return total
