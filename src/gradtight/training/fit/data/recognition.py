"""What a loader's data looks like without loading any, so that a resume can tell other data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from gradtight.training.fit.data.fingerprint import Fingerprint, alike, fingerprint
from gradtight.training.fit.data.sources import has_state, length_of, parts_of

_TABLES = (Tensor, np.ndarray, list, tuple, range)


class Appearance:
    """The loader's length, and the tensors, arrays and lists that its datasets hold."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.length = length_of(loader)
        self.batch_size = _first_count(loader, "batch_size")
        # Over all ranks, where they take turns through one order: by a DistributedSampler, or under Accelerate.
        replicas = _first_count(loader, "num_replicas")
        self.samples_per_step = _first_count(loader, "total_batch_size") or (
            replicas and replicas * (self.batch_size or 1)
        )
        self._tables = _tables(loader)

    def describe(self) -> dict[str, Any]:
        """It leaves out what the run itself changes, such as a cache or a replay buffer."""
        now = _tables(self._loader)
        self._tables = {path: mark for path, mark in self._tables.items() if now.get(path) == mark}
        length = self.length if length_of(self._loader) == self.length else None
        sizes = {"length": length, "batch_size": self.batch_size, "samples_per_step": self.samples_per_step}
        return sizes | {"tables": self._tables}

    def difference(self, saved: Mapping[str, Any] | None) -> str | None:
        if saved is None:  # Version 0.1 kept no description.
            return None
        if None not in (saved["length"], self.length) and saved["length"] != self.length:
            return f"an epoch had {saved['length']} batches and now has {self.length}"
        return self.other_contents(saved)

    def other_contents(self, saved: Mapping[str, Any]) -> str | None:
        for path, mark in saved["tables"].items():
            if path in self._tables and not alike(mark, self._tables[path]):
                return f"{path} holds other values"
        return None


def _tables(loader: Any) -> dict[str, Fingerprint]:
    found = {}
    for path, part in parts_of(loader).items():
        if isinstance(part, _TABLES):
            found[path] = part
        elif hasattr(part, "__getitem__") and not (isinstance(part, IterableDataset) or has_state(part)):
            found |= {f"{path}.{name}": value for name, value in getattr(part, "__dict__", {}).items()}
    return {path: fingerprint(value) for path, value in found.items() if isinstance(value, _TABLES)}


def _first_count(loader: Any, name: str) -> int | None:
    values = (getattr(part, name, None) for part in parts_of(loader).values())
    return next((value for value in values if type(value) is int), None)
