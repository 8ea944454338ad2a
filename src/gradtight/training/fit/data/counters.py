"""What loaders and samplers without a `state_dict` remember from epoch to epoch: counts, and orders."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gradtight.training.fit.data.sources import has_state

# An order is copied once an epoch. Anything longer is more likely a corpus of tokens.
_LONGEST_ORDER = 2**22


class Counters:
    """The attributes of iterable parts that are whole numbers or lists of them, such as `epoch` and `indices`."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {
            path: part
            for path, part in parts.items()
            if isinstance(part, Iterable) and hasattr(part, "__dict__") and not has_state(part)
        }
        self._first = self.read()
        self._moved: set[str] = set()

    def read(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value.clone() if isinstance(value, Tensor) else copy.copy(value)
            for path, part in self._parts.items()
            for name, value in (vars(type(part)) | vars(part)).items()
            if _is_counter(value)
        }

    def moved(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that the run changes. The others are the program's settings."""
        for key, value in self.read().items():
            if key not in self._moved and not np.array_equal(value, self._first.get(key, [])):
                self._moved.add(key)
        return {key: value for key, value in values.items() if key in self._moved}

    def write(self, values: Mapping[str, Any]) -> None:
        now = self.read()
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if path in self._parts and not np.array_equal(value, now.get(key, [])):
                setattr(self._parts[path], name, copy.deepcopy(value))
                self._moved.add(key)


def _is_counter(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_whole = not (value.is_floating_point() or value.is_complex())
        return value.ndim == 1 and value.is_cpu and is_whole and len(value) <= _LONGEST_ORDER
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and len(value) <= _LONGEST_ORDER
    if type(value) is list:
        return 0 < len(value) <= _LONGEST_ORDER and all(type(item) is int for item in value)
    return type(value) is int
