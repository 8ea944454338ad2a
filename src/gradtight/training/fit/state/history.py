"""What one `fit` leaves for the next one on the same Engine."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from gradtight.training.engine.engine import BaseEngine
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.state.settings import Settings


class History:
    def __init__(self, engine: BaseEngine) -> None:
        self.settings = Settings(engine)
        self.has_run = False
        # The digest of the checkpoint that the Engine last wrote or was loaded from.
        self.checkpoint: str | None = None
        # The paths of the unnamed state that the run has changed, and the first state of schedulers among it.
        self.changed: set[str] = set()
        self.schedules: dict[str, Any] = {}
        # Where the last fit ended. It has no batches if an exception ended it, perhaps half way through a step.
        self.step: int | None = None
        self.batches: Batches | None = None

    def batches_to_continue(self, loader: Iterable[Any], step: int) -> Batches | None:
        """The last fit's, if this one goes on from there with the same loader."""
        return self.batches if self.batches and self.batches.loader is loader and step == self.step else None

    def broke_off_at(self, step: int) -> bool:
        return self.batches is None and step == self.step


_HISTORIES: WeakKeyDictionary[BaseEngine, History] = WeakKeyDictionary()


def history_of(engine: BaseEngine) -> History:
    """After a fit that was refused, the settings are read again: the user may have undone a change."""
    if engine not in _HISTORIES or not _HISTORIES[engine].has_run:
        _HISTORIES[engine] = History(engine)
    return _HISTORIES[engine]
