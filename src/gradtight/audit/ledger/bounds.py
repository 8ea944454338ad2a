"""Keeping the history small in a program that makes optimizers or parameters without end."""

from typing import Any

from gradtight.audit.events import Opt, Param
from gradtight.audit.ledger.history import History

# What is let go of as a program ends still has to be judged, so the first to go are all kept.
_DEAD_OPTIMIZERS = 64
_DEAD_PARAMETERS = 8192
_PATTERNS = 4096


class Bounds:
    def __init__(self, history: History) -> None:
        self._history = history
        self._optimizers = 0
        self._parameters = 0

    def forget(self, thing: Opt | Param) -> bool:
        """Drop the tallies of what the program has let go of, once it has let go of too much."""
        if isinstance(thing, Opt):
            self._optimizers += 1
            if drop := self._optimizers > _DEAD_OPTIMIZERS:
                self._drop_optimizer(thing)
        else:
            self._parameters += 1
            if drop := self._parameters > _DEAD_PARAMETERS:
                self._drop_parameter(thing)
        self._history.overflowed |= drop
        return drop

    def trim(self) -> None:
        history = self._history
        tallies: list[dict[Any, Any]] = [history.losses, history.mixes, history.clippings, history.misscaled]
        for tally in tallies:
            while len(tally) > _PATTERNS:
                history.overflowed = True
                tally.popitem()

    def _drop_optimizer(self, opt: Opt) -> None:
        history = self._history
        history.courses.pop(opt, None)
        dropped = [loss for loss in history.losses.values() if opt in loss.writes]
        for loss in dropped:
            del history.losses[loss.site, loss.writes, loss.turn]
            history.orphans.pop(loss, None)
            for course in history.courses.values():
                del course.waiting[loss], course.follows[loss], course.preceded[loss]
        history.mixes = {
            key: mix
            for key, mix in history.mixes.items()
            if mix.opt is not opt and not any(part.loss in dropped for part in mix.params)
        }
        history.clippings = {key: c for key, c in history.clippings.items() if opt not in c.given}
        history.misscaled = {key: m for key, m in history.misscaled.items() if m.opt is not opt}
        history.schedules = {s: state for s, state in history.schedules.items() if opt not in s.drives}

    def _drop_parameter(self, param: Param) -> None:
        history = self._history
        history.hooked.discard(param)
        history.uses.pop(param, None)
        for counter in (history.read, history.moved, *history.orphans.values()):
            del counter[param]
