"""Gradients that the program's own code has read, and whether anything came of that."""

from gradtight.audit.events import Edit, Move, Params, Read
from gradtight.audit.ledger.contributions import Contribution
from gradtight.audit.ledger.history import History, LossHistory

# Past this many losses, a read gets the benefit of the doubt and is not followed.
_MOST_FOLLOWED = 256


class Reads:
    """A read can change the training only by way of a gradient or a weight that the program writes afterwards."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._followed: dict[LossHistory, int] = {}
        """The losses that have been read to no effect so far, each with the step of the latest read."""

    def read(self, event: Read, contributions: list[Contribution]) -> None:
        self._history.reads.update(event.params)
        if event.by_hook:
            self._history.hooked |= event.params
        for contribution in contributions:
            if (loss := contribution.loss) and not contribution.used_by:
                if not contribution.read:
                    loss.fetched.update(dict.fromkeys(contribution.owners, contribution.count))
                loss.kept |= event.kept
                loss.written_back |= event.consumed or len(self._followed) >= _MOST_FOLLOWED
                if not loss.written_back:
                    self._followed[loss] = self._history.steps
            contribution.read = True

    def assigned(self) -> None:
        """To any parameter: a copy may go to another network, as a meta-learner's does."""
        self._write_back(list(self._followed))

    def edited(self, event: Edit) -> None:
        """Before the next step, as sharpness-aware training does. One after the step clips or normalises weights."""
        self._write_back([loss for loss in self._writing(event.params) if self._followed[loss] == self._history.steps])

    def moved(self, event: Move) -> None:
        self._history.manual_updates.update(event.params)
        self._write_back(self._writing(event.params))

    def _writing(self, params: Params) -> list[LossHistory]:
        return [loss for loss in self._followed if any(not loss.writes.isdisjoint(param.owners) for param in params)]

    def _write_back(self, losses: list[LossHistory]) -> None:
        for loss in losses:
            loss.written_back = True
            del self._followed[loss]
