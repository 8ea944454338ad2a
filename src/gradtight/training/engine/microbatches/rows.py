"""Which parts of a batch have a row for each sample, and taking some of those rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtight._torch.pytree import map_leaves, tensors_in
from gradtight.errors import GradtightError

_WAY_OUT = "Pass split=, a function from a batch and a count to a list of parts."


class Rows:
    """A list inside a batch may hold the samples' own things (labels, texts, boxes) or several whole tensors (views).

    Its length mostly tells which. For a batch in which it does not, such as a short last one, `lists` remembers the
    earlier answers, by the list's place in the batch.
    """

    def __init__(self, batch: Any, lists: dict[int, bool]) -> None:
        self._batch, self._lists = batch, lists
        self.size = self._size()
        self._per_sample: set[int] = set()  # by id
        self._place = 0
        map_leaves(lambda _: None, batch, self._sort)

    def take(self, start: int, length: int) -> Any:
        return map_leaves(
            lambda item: item[start : start + length], self._batch, lambda item: id(item) in self._per_sample
        )

    def take_twice(self, start: int, length: int) -> Any:
        return map_leaves(
            lambda item: _twice(item[start : start + length]), self._batch, lambda item: id(item) in self._per_sample
        )

    def _size(self) -> int:
        """By the tensors that are in no inner list, if there are any."""
        outer: list[Any] = []
        map_leaves(outer.append, self._batch, lambda item: isinstance(item, Tensor) or self._is_inner_list(item))
        lengths = _lengths([item for item in outer if isinstance(item, Tensor)]) or _lengths(self._batch)
        if len(lengths) != 1:
            raise self._uncuttable()
        return lengths.pop()

    def _sort(self, item: Any) -> bool:
        """Note whether the item has a row for each sample. If so, nothing inside it matters."""
        if isinstance(item, Tensor | np.ndarray):
            has_rows = item.ndim > 0 and len(item) == self.size
            if isinstance(item, Tensor) and item.ndim > 0 and not has_rows:
                raise self._uncuttable()
        elif self._is_inner_list(item):
            self._place += 1
            has_rows = self._lists[self._place] = self._holds_samples(item)
        else:
            return False
        if has_rows:
            self._per_sample.add(id(item))
        return has_rows

    def _holds_samples(self, items: Any) -> bool:
        if len(items) != self.size:
            return False
        arrays = [_arrays_in(item) for item in items]
        is_whole = [any(each.ndim and len(each) == self.size for each in own) for own in arrays]
        if not any(is_whole) or any(each.ndim and len(each) != self.size for own in arrays for each in own):
            return True
        if len({(type(item), *(each.ndim for each in own)) for item, own in zip(items, arrays, strict=True)}) > 1:
            return False  # samples are all of one kind
        if self._place not in self._lists and self.size > 1:
            raise GradtightError(
                f"The batch of {self.size} has a list of {self.size} items whose tensors are as long, so "
                f"each item may be one sample's or the whole batch's. {_WAY_OUT}"
            )
        return self._lists.get(self._place, False)

    def _is_inner_list(self, item: Any) -> bool:
        is_record = item is self._batch or hasattr(item, "_fields") or isinstance(item, torch.Size)
        return isinstance(item, list | tuple) and not is_record

    def _uncuttable(self) -> GradtightError:
        lengths = _lengths(self._batch)
        cause = f"its tensors have the lengths {sorted(lengths)}" if lengths else "it holds no tensor"
        return GradtightError(f"The batch cannot be cut into microbatches along dimension 0: {cause}. {_WAY_OUT}")


def _twice(rows: Any) -> Any:
    if isinstance(rows, Tensor):
        return torch.cat([rows, rows])
    return np.concatenate([rows, rows]) if isinstance(rows, np.ndarray) else rows + rows


def _lengths(tree: Any) -> set[int]:
    return {len(tensor) for tensor in tensors_in(tree) if tensor.dim()}


def _arrays_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree, lambda item: isinstance(item, Tensor | np.ndarray))
    return found
