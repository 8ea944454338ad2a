"""The ledger's account of AMP scales: what each gradient was multiplied and divided by before it was used."""

import math

from gradtight.audit.deposits import Deposit
from gradtight.audit.history import History, Misscaled
from gradtight.probe.events import Clip, Opt, Step, Unscale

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


def check_scale(history: History, deposit: Deposit, opt: Opt, use: Step | Clip) -> None:
    for scale in deposit.scales:
        factor = scale / deposit.divided / (use.grad_scale if isinstance(use, Step) else 1)
        right = math.isclose(factor, 1, rel_tol=_ROUNDING) or (isinstance(use, Clip) and _allows_for(use.limit, factor))
        if deposit.loss and not right:
            case = Misscaled(opt, deposit.loss, use.site, isinstance(use, Clip), scale, factor, deposit.unscales)
            history.misscaled.setdefault((opt, deposit.loss, use.site, factor > 1), case).count += 1
            return


def _allows_for(limit: float, factor: float) -> bool:
    """A limit that was multiplied by the scale clips scaled gradients rightly. People type round numbers."""
    typed = limit == float(f"{limit:.1e}")
    product = not typed and math.isclose(limit / factor, float(f"{limit / factor:.1e}"))
    return factor > 1 and (4 * limit >= factor or product)
