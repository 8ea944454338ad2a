"""A loader's batches, epoch after epoch, from a position that can be saved."""

import copy
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.checkpoints.encoding import is_stateful
from gradtight.training.checkpoints.tensors import bytes_of
from gradtight.training.generators import Generators, get_states, preserved, set_states
from gradtight.training.loop.sources import generators_of, length_of, parts_of
from gradtight.training.loop.workers import Workers, has_plain_workers

END = object()


class Batches:
    """Draws exactly the random numbers that `for batch in loader` draws.

    To come back to a position it winds the generators back to the epoch's start, and loads and drops the
    batches that were taken. The fingerprint of one of them shows whether that gave the same epoch.
    A loader with `state_dict` is asked to find its own way back.
    """

    def __init__(self, loader: Iterable[Any], generators: Generators) -> None:
        self.loader: Any = loader
        self._parts = parts_of(loader)
        self.generators = {**generators, **generators_of(self._parts)}
        self._source = Workers(self.loader) if has_plain_workers(loader) else loader
        self._stateful = is_stateful(loader)
        self._replays = not self._stateful and not isinstance(loader, Sequence)
        self._with_state = {
            path: part for path, part in {**self._parts, "workers": self._source}.items() if is_stateful(part)
        }
        self.move_to(0, 0)

    def move_to(self, epoch: int, taken: int) -> None:
        """Go on after `taken` batches of that epoch, in whatever order it has now."""
        self.epoch, self.taken = epoch, taken
        self._iterator: Iterator[Any] | None = None
        self._start: dict[str, Any] | None = None
        self._probe: dict[str, Any] | None = None
        self._loader_state: Any = None

    def take(self) -> Any:
        """The next batch, or END once an epoch."""
        if self._iterator is None:
            self._iterator = self._reopen() if self.taken else self._open()
        index = self.taken + 1
        # At powers of two only: nearly free, and always one in the later half of what was taken.
        states = get_states(self.generators) if self._replays and index.bit_count() == 1 else None
        batch = next(self._iterator, END)
        if batch is END:
            self._end_epoch()
            return END
        self.taken = index
        if states is not None:
            self._probe = {"index": index, "random": states, "fingerprint": _fingerprint(batch)}
        return batch

    def ended(self) -> bool:
        """Whether the last batch ended an epoch of known length; `take` then gives no END for it."""
        if self._iterator is None or self.taken != self._length:
            return False
        batch = next(self._iterator, END)
        if batch is END:
            self._end_epoch()
        else:
            self._iterator = chain([batch], self._iterator)
        return batch is END

    def pause(self) -> None:
        """Let worker processes go. A later `take` finds the position again."""
        if getattr(self.loader, "num_workers", 0):
            if self._stateful and self._iterator is not None:
                self._loader_state = self.loader.state_dict()
            self._iterator = None
            if isinstance(self._source, Workers):
                self._source.close()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self.epoch, "taken": self.taken}
        if self._stateful:
            state["loader"] = self._loader_state or self.loader.state_dict()
        elif self._replays:
            state |= {"start": self._start or self._epoch_start(), "probe": self._probe}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._iterator is self.loader and self.taken == state["taken"]:
            return  # An iterator that is already there, and could not go back.
        self.move_to(state["epoch"], state["taken"])
        if self._stateful:
            self._loader_state = state.get("loader")
        elif self._replays:
            self._start, self._probe = state.get("start"), state.get("probe")

    def _open(self) -> Iterator[Any]:
        if self._loader_state is not None and not self.taken:
            self.loader.load_state_dict(self._loader_state)
        elif self._start is not None:
            self._rewind(self._start)
        elif self._replays:
            self._start = self._epoch_start()
        for part in self._parts.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        if self._loader_state is not None and self.taken:
            self.loader.load_state_dict(self._loader_state)
        self._loader_state = None
        self._length = length_of(self.loader)
        return iter(self._source)

    def _reopen(self) -> Iterator[Any]:
        replayed = self.taken if self._loader_state is None else 0
        with preserved(self.generators):
            iterator = self._open()
            same = [self._replay(iterator, index + 1) for index in range(replayed)]
        if not all(same):
            warnings.warn(
                f"The loader did not repeat the first {self.taken} batches of epoch {self.epoch}, so the "
                "data now differs from an undisturbed run's. Either it has changed, or the loader "
                "has state that fit cannot see: give it state_dict() and load_state_dict().",
                GradtightWarning,
                stacklevel=2,
            )
        return iterator

    def _replay(self, iterator: Iterator[Any], index: int) -> bool:
        if self._probe is None or self._probe["index"] != index:
            return next(iterator, END) is not END
        set_states(self.generators, self._probe["random"])
        return bool(_fingerprint(next(iterator, END)) == self._probe["fingerprint"])

    def _epoch_start(self) -> dict[str, Any]:
        parts = {path: copy.deepcopy(part.state_dict()) for path, part in self._with_state.items()}
        return {"random": get_states(self.generators), "parts": parts}

    def _rewind(self, start: dict[str, Any]) -> None:
        for path in self._with_state.keys() & start["parts"].keys():
            self._with_state[path].load_state_dict(copy.deepcopy(start["parts"][path]))
        if self.taken:
            set_states(self.generators, start["random"])
        else:
            start["random"] = get_states(self.generators)

    def _end_epoch(self) -> None:
        if not self.taken:
            raise GradtightError(
                f"The loader gave no batch in epoch {self.epoch}. "
                + (
                    "It is an iterator, which can be read only once: pass a DataLoader or a list."
                    if isinstance(self.loader, Iterator)
                    else "Is the dataset empty, or smaller than one batch with drop_last=True?"
                )
            )
        self.move_to(self.epoch + 1, 0)


def _fingerprint(batch: Any, total: int = 0) -> int:
    """A checksum of the numbers in a batch. Its text is left out: paths change between machines."""
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and not batch.is_nested:
        return zlib.crc32(bytes_of(batch), total)
    if isinstance(batch, np.ndarray | np.number | int | float) and np.asarray(batch).dtype.kind in "biufc":
        return zlib.crc32(np.asarray(batch).tobytes(), total)
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            total = _fingerprint(item, total)
    return total
