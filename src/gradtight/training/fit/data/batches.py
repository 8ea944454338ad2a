"""A loader's batches, epoch after epoch."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from gradtight.errors import GradtightError
from gradtight.training.fit.data.loader_state import END, state_of
from gradtight.training.fit.data.recognition import Appearance
from gradtight.training.fit.data.sources import generators_of, length_of, parts_of
from gradtight.training.rng import Generators


class Batches:
    """Draws exactly the random numbers that `for batch in loader` draws, whether or not it was interrupted."""

    def __init__(self, loader: Iterable[Any], generators: Generators) -> None:
        self.loader = loader
        self.generators = {**generators, **generators_of(parts_of(loader))}
        self._loader_state = state_of(loader, self.generators)
        self.epoch = self._taken = 0
        self.is_resumed = True
        self._iterator: Iterator[Any] | None = None

    @cached_property
    def appearance(self) -> Appearance:
        return Appearance(self.loader)

    def take(self) -> Any:
        """The next batch, or END once an epoch."""
        if self._iterator is None:
            self._iterator = self._open()
        batch = self._loader_state.fetch(self._iterator, self._taken + 1)
        if batch is END:
            self._end_epoch()
        else:
            self._taken += 1
        return batch

    def seek(self) -> None:
        """Find the way back into an epoch now, rather than at the next `take`."""
        if self._iterator is None and self._taken:
            self._iterator = self._open()

    def start_anew(self, epoch: int, taken: int) -> None:
        """Give up a position, for the start of an epoch whose order has not been used."""
        self.epoch, self._taken, self._iterator = epoch + bool(taken), 0, None
        self._loader_state.load({})
        self.is_resumed = False

    def expect_no_repeats(self) -> None:
        """The batches depend on the weights, so a resume counts them and does not compare them."""
        self._loader_state.compares = False

    def difference(self, state: dict[str, Any]) -> str | None:
        """How the data differs from that of a `state_dict`, as far as its first batch shows."""
        return self._loader_state.difference(state) if self._loader_state.compares else None

    def has_taken_all(self) -> bool:
        """Of an epoch of known length."""
        return self._iterator is not None and self._taken == self._length

    def left_until(self, epoch: int) -> int | None:
        """Batches before the start of that epoch, if known."""
        length = length_of(self.loader)
        return None if length is None else (epoch - self.epoch) * length - self._taken

    def ended(self) -> bool:
        """After `has_taken_all`: whether the loader agrees. `take` then gives no END for this epoch."""
        assert self._iterator is not None
        self._loader_state.near_end()
        batch = next(self._iterator, END)
        if batch is END:
            self._end_epoch()
        else:
            self._iterator = chain([batch], self._iterator)
        return batch is END

    def pause(self) -> None:
        """Let worker processes go. A later `take` finds the position again."""
        if getattr(self.loader, "num_workers", 0):
            self._loader_state.pause(self._taken)
            self._iterator = None

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "taken": self._taken, "appearance": self.appearance.describe()}
        return place | self._loader_state.state(self._taken)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With only `epoch` and `taken`, it goes on from there in whatever order that epoch has now."""
        if self._iterator is self.loader and self._taken == state["taken"]:
            return  # An iterator that is already there, and could not go back.
        self.epoch, self._taken, self._iterator = state["epoch"], state["taken"], None
        self._loader_state.load(state)

    def _open(self) -> Iterator[Any]:
        iterator = self._loader_state.open(self.epoch, self._taken)
        self._length = length_of(self.loader)
        return iterator

    def _end_epoch(self) -> None:
        if not self._taken:
            hint = (
                "It is an iterator, which can be read only once: pass a DataLoader or a list."
                if isinstance(self.loader, Iterator)
                else "Is the dataset empty, or smaller than one batch with drop_last=True?"
            )
            raise GradtightError(f"The loader gave no batch in epoch {self.epoch}. {hint}")
        self.epoch, self._taken, self._iterator = self.epoch + 1, 0, None
        self._loader_state.end_epoch()
