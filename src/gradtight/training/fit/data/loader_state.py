"""Ways back to a place in an epoch: counting batches, replaying them, or asking the loader."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradtight._torch.data import set_epoch
from gradtight.errors import GradtightError
from gradtight.training.fit.data.counters import Counters
from gradtight.training.fit.data.fingerprint import Fingerprint, alike, checksum, fingerprint
from gradtight.training.fit.data.sources import draws_only_for_the_batch, has_state, parts_of
from gradtight.training.fit.data.workers import Workers, has_persistent_workers
from gradtight.training.rng import Generators, get_states, preserved, same_state, set_states

END = object()
# So many fetches that drew random numbers are remembered, at up to 15 kB each in a checkpoint.
_RNG_STATES_KEPT = 256
# An epoch's first batches are all probed, because a loader that reads ahead has made some of them before any step.
_FIRST_PROBED = 8


class NotRepeatedError(GradtightError):
    """The loader cannot be brought back to where it was."""


class LoaderState:
    """Drops the batches that were taken, which is all that a list needs."""

    def __init__(self, loader: Any, generators: Generators) -> None:
        self._source: Iterable[Any] = loader
        self._parts, self._generators = parts_of(loader), generators
        self.compares = True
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

    def end_epoch(self) -> None:
        """The epoch has ended."""

    def pause(self, taken: int) -> None:
        """The iterator is about to be dropped."""

    def state(self, taken: int) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        """Whatever `state` lacks is forgotten."""

    def difference(self, state: dict[str, Any]) -> str | None:
        """Before `load`: how a look at the loader shows that `state` is of other data."""
        return None

    def _begin(self, epoch: int) -> Iterator[Any]:
        self._set_epoch(epoch)
        return iter(self._source)

    def _set_epoch(self, epoch: int) -> None:
        for part in self._parts.values():
            set_epoch(part, epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        iterator = self._begin(epoch)
        if not all(self._repeats(iterator, index + 1) for index in range(taken)):
            raise NotRepeatedError(
                f"The loader did not repeat the first {taken} batches of epoch {epoch}. Either the data has changed, "
                "or the loader has state that fit cannot see: give it state_dict() and load_state_dict(), or hand "
                "fit the DataLoader inside it. To go on from the start of a new epoch, pass new_settings=True."
            )
        return iterator

    def _repeats(self, iterator: Iterator[Any], index: int) -> bool:
        return next(iterator, END) is not END


class ReplayedState(LoaderState):
    """First winds generators, samplers and workers back to the epoch's start, and checks one batch on the way.

    It also remembers the run's first batch. That tells apart three loaders that fail the check: with other data it
    is another, but steadily so; with hidden state it is the same, but only once; with an unseeded generator it is
    never the same. No run of the last kind repeats another, so there a resume is as good as going on.
    """

    _start: dict[str, Any] | None  # what to wind back to
    _probe: dict[str, Any] | None  # a recent batch's index, RNG state and fingerprint
    _origin: dict[str, Any] | None  # the epoch, start and probe of the run's first batch
    _rng_states: dict[int, dict[str, Any]]  # before each fetch that drew random numbers

    def __init__(self, loader: Any, generators: Generators) -> None:
        super().__init__(loader, generators)
        self._records_rng = not draws_only_for_the_batch(loader)
        if has_persistent_workers(loader):
            self._source = Workers(loader)
        parts = {**self._parts, "workers": self._source}
        self._with_state = {path: part for path, part in parts.items() if has_state(part)}
        self._counters = Counters(self._parts)
        self._epoch = 0
        self._began_alike = False

    def fetch(self, iterator: Iterator[Any], index: int) -> Any:
        # Powers of two are nearly free, and leave a probe in the later half of what was taken.
        is_probed = index <= _FIRST_PROBED or index.bit_count() == 1
        if not (is_probed or self._records_rng):
            return next(iterator, END)
        states, batch = get_states(self._generators), next(iterator, END)
        drew = self._records_rng and self._note_rng(index, states)
        if is_probed or drew:
            self._probe = {"index": index, "random": states, "values": fingerprint(batch)}
            if self._origin is None and index == 1:
                self._origin = {"epoch": self._epoch, "start": self._start, "probe": self._probe}
        return batch

    def end_epoch(self) -> None:
        self.load({"origin": self._origin})

    def pause(self, taken: int) -> None:
        if isinstance(self._source, Workers):
            self._source.close()

    def state(self, taken: int) -> dict[str, Any]:
        origin = self._origin and self._origin | {"start": self._what_moves(self._origin["start"])}
        start = self._what_moves(self._start or self._as_it_is())
        return {"start": start, "probe": self._probe, "origin": origin, "draws": dict(self._rng_states)}

    def load(self, state: dict[str, Any]) -> None:
        self._start, self._probe, self._origin = state.get("start"), state.get("probe"), state.get("origin")
        self._rng_states = dict(state.get("draws", {}))

    def difference(self, state: dict[str, Any]) -> str | None:
        origin = state.get("origin")
        if not origin or isinstance(self._source, Iterator) or (state["taken"] and origin["epoch"] == state["epoch"]):
            return None  # The replay comes past that batch, and an earlier look would move any hidden state.
        first, second = self._look(origin), self._look(origin)
        self._began_alike = alike(first, origin["probe"]["values"])
        if self._began_alike == alike(first, second):
            return None
        if self._began_alike:
            return "the loader has state that fit cannot see, so give it state_dict() and load_state_dict()"
        return "the run began with another batch than the loader now does"

    def _note_rng(self, index: int, before: dict[str, Any]) -> bool:
        """A reshuffle or a shuffle buffer draws between steps, and a replay must give it the same numbers."""
        after = get_states(self._generators)
        if moved := {name: state for name, state in before.items() if not same_state(state, after[name])}:
            self._rng_states[index] = moved
            if len(self._rng_states) > _RNG_STATES_KEPT:
                del self._rng_states[next(iter(self._rng_states))]
        return bool(moved)

    def _begin(self, epoch: int) -> Iterator[Any]:
        if self._start:
            self._rewind(self._start)
        self._epoch, self._start = epoch, self._as_it_is()
        return super()._begin(epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        if self._start:
            set_states(self._generators, self._start["random"])
        try:
            return super()._return_to(epoch, taken)
        except NotRepeatedError:
            if not self._is_unseeded(epoch):
                raise
        self._probe = self._origin = None
        return super()._return_to(epoch, taken)

    def _is_unseeded(self, epoch: int) -> bool:
        if self._began_alike or isinstance(self._source, Iterator):
            return False
        place: dict[str, Any] = {"epoch": epoch, "start": self._start, "probe": {"random": {}}}
        return not alike(self._look(place), self._look(place))

    def _repeats(self, iterator: Iterator[Any], index: int) -> bool:
        set_states(self._generators, self._rng_states.get(index, {}))
        probe = self._probe if self._probe and self._probe["index"] == index else None
        first = self._origin["probe"] if self._origin and (self._epoch, index) == (self._origin["epoch"], 1) else None
        if known := probe or first:
            set_states(self._generators, known["random"])
        batch = next(iterator, END)
        if first:
            self._began_alike = _matches(batch, first)
        return batch is not END and all(_matches(batch, each) for each in (probe, first) if each and self.compares)

    def _look(self, place: dict[str, Any]) -> Fingerprint:
        """The first batch of an epoch that began at `place`. Whatever can be put back afterwards is."""
        present = self._as_it_is()
        with preserved(self._generators):
            self._rewind(place["start"])
            set_states(self._generators, place["start"]["random"])
            iterator = LoaderState._begin(self, place["epoch"])
            set_states(self._generators, place["probe"]["random"])
            found = fingerprint(next(iterator, END))
            del iterator
        self._rewind(present)
        return found

    def _rewind(self, start: dict[str, Any]) -> None:
        for path, state in start["parts"].items():
            if path in self._with_state:
                self._with_state[path].load_state_dict(copy.deepcopy(state))
        self._counters.write(start.get("counters", {}))

    def _as_it_is(self) -> dict[str, Any]:
        parts = {path: copy.deepcopy(part.state_dict()) for path, part in self._with_state.items()}
        return {"random": get_states(self._generators), "parts": parts, "counters": self._counters.read()}

    def _what_moves(self, start: dict[str, Any]) -> dict[str, Any]:
        return start | {"counters": self._counters.moved(start.get("counters", {}))}


def _matches(batch: Any, probe: dict[str, Any]) -> bool:
    if "values" in probe:
        return alike(fingerprint(batch), probe["values"])
    return bool(checksum(batch) == probe["fingerprint"])


class OwnState(LoaderState):
    """For a loader with `state_dict`, whose next `iter` after `load_state_dict` goes on where it was.

    Loaders disagree on what the state of a finished one means, so it is always taken just after a batch.
    Other data is told by the run's first two batches.
    """

    _source: Any
    _to_load: Any
    _after_last_batch: Any
    _first: list[dict[str, Any]]  # for each of those, what it was fetched from and its fingerprint
    _began: dict[str, Any]

    def fetch(self, iterator: Iterator[Any], index: int) -> Any:
        if index > 2 or index != len(self._first) + 1 or not self._began:
            return next(iterator, END)
        origin = self._began | {"random": get_states(self._generators)}
        if index > 1:
            origin["loader"] = copy.deepcopy(self._source.state_dict())
        if (batch := next(iterator, END)) is not END:
            self._first.append(origin | {"values": fingerprint(batch)})
        return batch

    def difference(self, state: dict[str, Any]) -> str | None:
        """The same data gives the first batch if the loader is seeded, and the second if its state is exact."""
        if len(first := state.get("first", ())) < 2:
            return None
        with preserved(self._generators):
            set_states(self._generators, first[0]["start"])
            self._set_epoch(first[0]["epoch"])
            present = copy.deepcopy(self._source.state_dict())
            is_same = any(alike(self._look(each), each["values"]) for each in first)
            is_same = is_same or not alike(self._look(first[1]), self._look(first[1]))  # It never repeats itself.
            self._source.load_state_dict(present)
        return None if is_same else "the run began with other batches than the loader now does"

    def _look(self, origin: dict[str, Any]) -> Fingerprint:
        set_states(self._generators, origin["start"])
        if "loader" in origin:
            self._source.load_state_dict(copy.deepcopy(origin["loader"]))
        iterator = iter(self._source)
        set_states(self._generators, origin["random"])
        return fingerprint(next(iterator, END))

    def near_end(self) -> None:
        self._after_last_batch = copy.deepcopy(self._source.state_dict())

    def pause(self, taken: int) -> None:
        self._to_load = self.state(taken)["loader"]

    def state(self, taken: int) -> dict[str, Any]:
        loader = self._to_load or (self._source.state_dict() if taken else self._after_last_batch)
        return {"loader": loader, "first": self._first}

    def load(self, state: dict[str, Any]) -> None:
        self._to_load, self._after_last_batch = state.get("loader"), None
        self._first, self._began = list(state.get("first", ())), {}

    def _begin(self, epoch: int) -> Iterator[Any]:
        if (state := self._to_load) is not None:
            with preserved(self._generators):
                if next(self._return_to(epoch - 1, 0), END) is not END:
                    self._source.load_state_dict(state)  # It had already moved on to the next epoch.
        self._began = {} if self._first else {"epoch": epoch, "start": get_states(self._generators)}
        return super()._begin(epoch)

    def _return_to(self, epoch: int, taken: int) -> Iterator[Any]:
        if self._to_load is None:
            return super()._return_to(epoch, taken)
        self._set_epoch(epoch)
        self._source.load_state_dict(copy.deepcopy(self._to_load))
        self._to_load = None
        iterator: Iterator[Any] = iter(self._source)
        return iterator


def state_of(loader: Any, generators: Generators) -> LoaderState:
    if has_state(loader):
        return OwnState(loader, generators)
    return (LoaderState if isinstance(loader, Sequence) else ReplayedState)(loader, generators)
