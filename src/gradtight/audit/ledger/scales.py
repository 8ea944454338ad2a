"""The ledger's account of AMP scales: what each gradient was multiplied and divided by before it was used."""

import math

from gradtight.audit.events import Clip, Opt, OptimizerStep, Unscale
from gradtight.audit.ledger.contributions import Deposit
from gradtight.audit.ledger.history import History, Misscaled

_ROUNDING = 1e-3


def unscaled(deposit: Deposit, event: Unscale) -> None:
    deposit.divided *= event.scale
    deposit.unscales = (*deposit.unscales[-2:], event.site)


def rescaled(deposit: Deposit, factor: float) -> None:
    """By hand. A division by the length of a window leaves the scale alone; anything that may be more voids it."""
    net = max(deposit.scales, default=1.0) / deposit.divided
    if net != 1 and math.isclose(factor * net, 1, rel_tol=_ROUNDING):
        deposit.divided *= net
    elif factor > 2 or abs(math.log(factor * net)) < abs(math.log(net)) / 2:
        deposit.scales = frozenset()


def check_scale(history: History, deposit: Deposit, opt: Opt, use: OptimizerStep | Clip) -> None:
    grad_scale, limit = (use.grad_scale, 0.0) if isinstance(use, OptimizerStep) else (1.0, use.limit)
    for scale in deposit.scales:
        factor = scale / deposit.divided / grad_scale
        if deposit.loss and not math.isclose(factor, 1, rel_tol=_ROUNDING):
            case = Misscaled(opt, deposit.loss, use.site, isinstance(use, Clip), scale, factor, deposit.unscales, limit)
            case = history.misscaled.setdefault((opt, deposit.loss, use.site, factor > 1), case)
            case.count += 1
            case.asked |= deposit.scale_asked
            if factor != case.factor and not (isinstance(use, Clip) and use.limit_unknown):
                case.follows = limit != case.limit
            return


def allows_for_scale(history: History, case: Misscaled) -> bool:
    """Whether a clip's limit was multiplied by the scale, so that it clips scaled gradient rightly."""
    if not case.at_clip or case.factor < 1:
        return False
    if case.follows is not None:
        return case.follows
    # While the scale stands still, it tells whether the program has asked for it. If it asks elsewhere in the loop,
    # as logging does too, there are two readings: `limit` and `limit / scale`. Take the one that is nearer to 1.
    return case.asked or (history.scale_asked and case.limit > math.sqrt(case.factor))
