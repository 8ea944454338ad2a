"""What one `fit` leaves for the next one on the same Engine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gradtight.training.fit.checkpoints.settings import Settings
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.registry import Inventory
from gradtight.training.rng import generators_of

if TYPE_CHECKING:
    from gradtight.training.engine.engine import BaseEngine

_MEMORIES: "WeakKeyDictionary[BaseEngine, Memory]" = WeakKeyDictionary()


class Memory:
    def __init__(self, engine: "BaseEngine") -> None:
        self.settings = Settings(engine)
        self.has_run = False
        # The digest of the checkpoint that the Engine last wrote or was loaded from.
        self.checkpoint: str | None = None
        # The step at which an exception ended fit, perhaps half way through a batch.
        self.broken_at: int | None = None
        # The names of the flags and of the unnamed state that the run has changed.
        self.moved: set[str] = set()
        self.schedules: dict[str, Any] = {}
        self.kept_its_place = False
        self._rested: tuple[int, Batches] | None = None

    def batches_of(self, loader: Iterable[Any], held: Inventory) -> Batches:
        """The last fit's, if this one goes on with the same loader."""
        step, batches = self._rested or (None, None)
        self.kept_its_place = False
        if batches is not None and batches.loader is loader and step == held.engine.step_count:
            self.kept_its_place = True
            return batches
        return Batches(loader, generators_of(held.engine.state, held.device))

    @contextmanager
    def running(self, engine: "BaseEngine") -> Iterator[None]:
        self.has_run, self._rested, self.broken_at = True, None, None
        try:
            yield
        finally:
            if self._rested is None:
                self.broken_at = engine.step_count

    def rest(self, engine: "BaseEngine", batches: Batches) -> None:
        """Training ends between two steps."""
        self._rested = engine.step_count, batches


def memory_of(engine: "BaseEngine") -> Memory:
    """After a fit that was refused, the settings are read again: the user may have undone a change."""
    if engine not in _MEMORIES or not _MEMORIES[engine].has_run:
        _MEMORIES[engine] = Memory(engine)
    return _MEMORIES[engine]
