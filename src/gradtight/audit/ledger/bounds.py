"""Keeping the history small in a program that makes optimizers or parameters without end."""

from gradtight.audit.events import Opt, Param
from gradtight.audit.ledger.history import History

# What is freed as a program ends still has to be judged, so the first to go are all kept.
_FREED_OPTIMIZERS_KEPT = 64
_FREED_PARAMETERS_KEPT = 8192


class Bounds:
    def __init__(self, history: History) -> None:
        self._history = history
        self._optimizers = 0
        self._parameters = 0

    def forget(self, thing: Opt | Param) -> bool:
        """Drop the records of what the program has freed, once it has freed too much. Say whether they went."""
        if isinstance(thing, Opt):
            self._optimizers += 1
            if drop := self._optimizers > _FREED_OPTIMIZERS_KEPT:
                self._drop_optimizer(thing)
        else:
            self._parameters += 1
            if drop := self._parameters > _FREED_PARAMETERS_KEPT:
                self._drop_parameter(thing)
        self._history.overflowed |= drop
        return drop

    def _drop_optimizer(self, opt: Opt) -> None:
        history = self._history
        history.optimizers.pop(opt, None)
        dropped = [loss for loss in history.losses.values() if opt in loss.writes]
        for loss in dropped:
            del history.losses[loss.site, loss.writes, loss.turn]
            history.unowned.pop(loss, None)
            for stats in history.optimizers.values():
                del stats.waiting[loss], stats.follows[loss], stats.preceded[loss]
        history.step_sources = {
            key: sources
            for key, sources in history.step_sources.items()
            if sources.opt is not opt and not any(source.loss in dropped for source in sources.params)
        }

    def _drop_parameter(self, param: Param) -> None:
        history = self._history
        history.hooked.discard(param)
        for counter in (history.reads, history.manual_updates, *history.unowned.values()):
            del counter[param]
