"""The ledger's tallies of clips: what each covered, and whether a step then used that."""

from collections import defaultdict
from typing import NamedTuple

from gradtight.audit.events import Clip, Opt, OptimizerStep, Param
from gradtight.audit.ledger.contributions import Deposit
from gradtight.audit.ledger.history import Clipping, History, Loss, Opts


class _Call(NamedTuple):
    clipping: Clipping
    bit: bool
    losses: frozenset[Loss | None]
    step: int


class ClipBook:
    def __init__(self, history: History) -> None:
        self._history = history
        self._standing: dict[Opt, dict[Clipping, _Call]] = defaultdict(dict)
        """The clips that each optimizer's gradient has had since it was last written."""
        self._overtaken: dict[Opt, dict[tuple[Clipping, Loss], bool]] = defaultdict(dict)
        """Those that more gradient followed, and whether they had shortened a sum still being added up."""
        self._recent: set[Clipping] = set()
        self._unclipped: set[Opt] = set()

    def clipped(self, clip: Clip, deposits: list[Deposit]) -> None:
        given = _union([param.owners for param in clip.params])
        fresh = _union([deposit.owners for deposit in deposits if not deposit.used_by])
        spent = _union([deposit.used_by for deposit in deposits]) - fresh
        key = clip.site, given, fresh, spent, not deposits
        clipping = self._history.clippings.get(key)
        if clipping is None:
            covered = {param for deposit in deposits for param in deposit.params & clip.params}
            clipping = Clipping(clip.site, given, fresh, spent, clip.params, covered, clip.by_norm)
            self._history.clippings[key] = clipping
        bit = clip.norm is not None and clip.norm > clip.limit
        clipping.count += 1
        clipping.measured += clip.norm is not None
        clipping.bit += bit
        call = _Call(clipping, bit, frozenset(deposit.loss for deposit in deposits), self._history.steps)
        for opt in fresh:
            self._standing[opt][clipping] = call
        clipping.late.update(spent & self._unclipped)
        self._recent.add(clipping)

    def wrote(self, loss: Loss) -> None:
        for opt in loss.writes if self._standing else ():
            for call in self._standing.pop(opt, {}).values():
                partial = call.bit and loss in call.losses and call.step == self._history.steps
                overtaken = self._overtaken[opt]
                overtaken[call.clipping, loss] = partial or overtaken.get((call.clipping, loss), False)

    def cleared(self, opt: Opt) -> None:
        self._standing.pop(opt, None)
        self._overtaken.pop(opt, None)

    def stepped(self, step: OptimizerStep, deposits: list[Deposit]) -> None:
        opt = step.opt
        standing, overtaken = self._standing.pop(opt, {}), self._overtaken.pop(opt, {})
        recent, self._recent = self._recent, set()
        for clipping in standing:
            clipping.served[opt] += 1
        # Gradient made by hand may well be a copy of one that was clipped.
        if not deposits or any(deposit.loss is None for deposit in deposits):
            self._unclipped.discard(opt)
        elif standing:
            self._unclipped.discard(opt)
            for (clipping, loss), partial in overtaken.items():
                clipping.partial[opt, loss] += partial
        else:
            self._unclipped.add(opt)
            for clipping, loss in overtaken:
                clipping.early[opt, loss] += 1
            for clipping in recent:
                clipping.missed[opt] += 1

    def forget(self, thing: Opt | Param) -> None:
        if isinstance(thing, Opt):
            self.cleared(thing)
            self._unclipped.discard(thing)


def _union(groups: list[Opts]) -> Opts:
    return frozenset().union(*set(groups))
