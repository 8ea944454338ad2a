"""Ways back to a place in an epoch: counting batches, replaying them, or asking the loader."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from gradtight.errors import GradtightWarning
from gradtight.training.data.fingerprint import fingerprint
from gradtight.training.data.sources import has_state, parts_of
from gradtight.training.data.workers import Workers, has_persistent_workers
from gradtight.training.generators import Generators, get_states, preserved, set_states

END = object()


class Bookmark:
    """Drops the batches that were taken, which is all that a list needs."""

    def __init__(self, loader: Any, generators: Generators) -> None:
        self._source: Iterable[Any] = loader
        self._parts, self._generators = parts_of(loader), generators
        self.load({})

    def open(self, epoch: int, taken: int) -> Iterator[Any]:
        """The rest of an epoch. Finding one's way into it draws no random numbers."""
        if not taken:
            return self._begin(epoch)
        with preserved(self._generators):
            return self._return_to(epoch, taken)

    def fetch(self, iterator: Iterator[Any], index: int) -> Any:
        """The epoch's batch number `index`, counting from 1, or END."""
        return next(iterator, END)

    def near_end(self) -> None:
        """The epoch's last batch has been taken, and the loader has not yet been told."""

    def turn_page(self) -> None:
        """The epoch has ended."""

    def pause(self, taken: int) -> None:
        """The iterator is about to be dropped."""

    def state(self, taken: int) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        """Whatever `state` lacks is forgotten."""

    def _begin(self, epoch: int) -> Iterator[Any]:
        self._set_epoch(epoch)
        return iter(self._source)

    def _set_epoch(self, epoch: int) -> None:
        for part in self._parts.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        iterator = self._begin(epoch)
        if sum(self._repeats(iterator, index + 1) for index in range(taken)) < taken:
            warnings.warn(
                f"The loader did not repeat the first {taken} batches of epoch {epoch}, so the data now differs from "
                "an undisturbed run's. Either it has changed, or the loader has state that fit cannot see: give it "
                "state_dict() and load_state_dict().",
                GradtightWarning,
                stacklevel=2,
            )
        return iterator

    def _repeats(self, iterator: Iterator[Any], index: int) -> bool:
        return next(iterator, END) is not END


class Replaying(Bookmark):
    """First winds generators, samplers and workers back to the epoch's start, and checks one batch on the way."""

    _start: dict[str, Any] | None
    _probe: dict[str, Any] | None

    def __init__(self, loader: Any, generators: Generators) -> None:
        super().__init__(loader, generators)
        if has_persistent_workers(loader):
            self._source = Workers(loader)
        parts = {**self._parts, "workers": self._source}
        self._with_state = {path: part for path, part in parts.items() if has_state(part)}

    def fetch(self, iterator: Iterator[Any], index: int) -> Any:
        # Powers of two are nearly free, and leave a probe in the later half of what was taken. An epoch's first
        # batches are all probed, because a loader that reads ahead has made some of them before any step.
        if index > 8 and index.bit_count() > 1:
            return next(iterator, END)
        states, batch = get_states(self._generators), next(iterator, END)
        self._probe = {"index": index, "random": states, "fingerprint": fingerprint(batch)}
        return batch

    def turn_page(self) -> None:
        self.load({})

    def pause(self, taken: int) -> None:
        if isinstance(self._source, Workers):
            self._source.close()

    def state(self, taken: int) -> dict[str, Any]:
        return {"start": self._start or self._as_it_is(), "probe": self._probe}

    def load(self, state: dict[str, Any]) -> None:
        self._start, self._probe = state.get("start"), state.get("probe")

    def _begin(self, epoch: int) -> Iterator[Any]:
        for path, state in self._start["parts"].items() if self._start else ():
            if path in self._with_state:
                self._with_state[path].load_state_dict(copy.deepcopy(state))
        self._start = self._as_it_is()
        return super()._begin(epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        if self._start:
            set_states(self._generators, self._start["random"])
        return super()._return_to(epoch, taken)

    def _repeats(self, iterator: Iterator[Any], index: int) -> bool:
        if self._probe is None or self._probe["index"] != index:
            return super()._repeats(iterator, index)
        set_states(self._generators, self._probe["random"])
        return bool(fingerprint(next(iterator, END)) == self._probe["fingerprint"])

    def _as_it_is(self) -> dict[str, Any]:
        parts = {path: copy.deepcopy(part.state_dict()) for path, part in self._with_state.items()}
        return {"random": get_states(self._generators), "parts": parts}


class Asking(Bookmark):
    """For a loader with `state_dict`, whose next `iter` after `load_state_dict` goes on where it was.

    Loaders disagree on what the state of a finished one means, so it is always taken just after a batch.
    """

    _source: Any
    _to_load: Any
    _after_last_batch: Any

    def near_end(self) -> None:
        self._after_last_batch = copy.deepcopy(self._source.state_dict())

    def pause(self, taken: int) -> None:
        self._to_load = self.state(taken)["loader"]

    def state(self, taken: int) -> dict[str, Any]:
        return {"loader": self._to_load or (self._source.state_dict() if taken else self._after_last_batch)}

    def load(self, state: dict[str, Any]) -> None:
        self._to_load, self._after_last_batch = state.get("loader"), None

    def _begin(self, epoch: int) -> Iterator[Any]:
        if (state := self._to_load) is not None:
            with preserved(self._generators):
                if next(self._return_to(epoch - 1, 0), END) is not END:
                    self._source.load_state_dict(state)  # It had already moved on to the next epoch.
        return super()._begin(epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        if self._to_load is None:
            return super()._return_to(epoch, taken)
        self._set_epoch(epoch)
        self._source.load_state_dict(copy.deepcopy(self._to_load))
        self._to_load = None
        iterator: Iterator[Any] = iter(self._source)
        return iterator
