"""The ledger's account of gradients that the program's own code has looked at, and of what came of that."""

from gradtight.audit.events import Edit, Move, Params, Read
from gradtight.audit.ledger.contributions import Deposit
from gradtight.audit.ledger.history import History, Loss

_MOST_OPEN = 256


class ReadBook:
    """A look can change the training only by way of a gradient or a weight that the program writes afterwards."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._open: dict[Loss, int] = {}
        """The losses that have been looked at to no effect so far, each with the step of the latest look."""

    def read(self, event: Read, deposits: list[Deposit]) -> None:
        self._history.read.update(event.params)
        if event.by_hook:
            self._history.hooked |= event.params
        for deposit in deposits:
            if (loss := deposit.loss) and not deposit.used_by:
                if not deposit.read:
                    loss.looked.update(dict.fromkeys(deposit.owners, deposit.count))
                loss.kept |= event.kept
                loss.handed_on |= event.consumed or len(self._open) >= _MOST_OPEN
                if not loss.handed_on:
                    self._open[loss] = self._history.steps
            deposit.read = True

    def assigned(self) -> None:
        """To any parameter: a copy may go to another network, as a meta-learner's does."""
        self._hand_on(list(self._open))

    def edited(self, event: Edit) -> None:
        """Before the next step, as sharpness-aware training does. One after the step clips or normalises weights."""
        self._hand_on([loss for loss in self._writing(event.params) if self._open[loss] == self._history.steps])

    def moved(self, event: Move) -> None:
        self._history.moved.update(event.params)
        self._hand_on(self._writing(event.params))

    def _writing(self, params: Params) -> list[Loss]:
        return [loss for loss in self._open if any(not loss.writes.isdisjoint(param.owners) for param in params)]

    def _hand_on(self, losses: list[Loss]) -> None:
        for loss in losses:
            loss.handed_on = True
            del self._open[loss]
