"""Parameters that are meant to train belong to no optimizer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from gradtight.audit.events import Opt, Param
from gradtight.audit.faults import Fault, Spot, named
from gradtight.audit.ledger.history import History, Loss
from gradtight.audit.record import Severity

Reason = Literal["unregistered", "replaced", "forward", "thawed", "solo", "fresh", "doubtful"]
_FEWEST = 3
_SEVERITIES: dict[Reason, Severity] = {"doubtful": "note", "fresh": "warning", "solo": "warning", "thawed": "warning"}
_REMARKS: dict[Reason, tuple[str, str]] = {
    "unregistered": (
        "is in a plain list or dict, or is a plain tensor, so parameters() misses it",
        "make it an nn.Parameter, and hold it in an attribute, an nn.ModuleList or an nn.ParameterList",
    ),
    "replaced": (
        "is not what the optimizer was given",
        "make the optimizer after the last change to the model",
    ),
    "forward": ("is made inside a forward", "make it in __init__, before the optimizer"),
    "thawed": (
        "was frozen when the optimizer was made, and is no longer",
        "add it to the optimizer when it thaws, with add_param_group, or give the optimizer the frozen parameters too",
    ),
    "solo": ("has a term of the loss to itself", "add it to an optimizer"),
    "fresh": (
        "still has its initial values",
        "add it to an optimizer; if it is meant to stay fixed, call requires_grad_(False) on it",
    ),
    "doubtful": ("", "add it to an optimizer, or call requires_grad_(False) on it to save the work"),
}


def check(history: History) -> Iterator[Fault]:
    owned = {param for opt in history.courses for param in opt.params}
    spare = _spare(history)
    counts = sum(history.orphans.values(), Counter[Param]())
    remade = Counter(param.made for param in counts if param.origin == "forward")
    found: dict[tuple[Reason, Opt], tuple[Loss, set[Param]]] = {}
    # A loss that serves nobody, as an attack's, shows no intent. One that serves few is nearer the mark.
    for loss in sorted(history.orphans, key=lambda loss: -len(loss.feeds & loss.writes) / (len(loss.writes) or 1)):
        if not loss.feeds:
            continue
        opt = max(loss.feeds, key=lambda opt: _claim(opt, spare))
        for param in sorted(history.orphans[loss], key=lambda param: param.number):
            if param in owned or param in history.hooked or history.by_hand(param):
                continue
            if max(counts[param], remade[param.made]) >= _FEWEST and (reason := _reason(history, param, opt, spare)):
                owned.add(param)
                found.setdefault((reason, opt), (loss, set()))[1].add(param)
    for (reason, opt), (loss, params) in found.items():
        yield _fault(history, reason, opt, loss, params)


def _claim(opt: Opt, spare: dict[Opt, list[Param]]) -> tuple[bool, bool, int, int]:
    """How likely it is that a forgotten parameter was meant for this one, of the optimizers that a loss feeds.

    First comes one that holds parameters which never run, then one that trains modules and not just an input or a
    scale, then the one that trains most, and then the one that was made first.
    """
    return opt in spare, _trains_modules(opt), sum(math.prod(param.shape) for param in opt.params), -opt.number


def _trains_modules(opt: Opt) -> bool:
    return any(param.origin != "bare" for param in opt.params)


def _spare(history: History) -> dict[Opt, list[Param]]:
    """The trainable parameters that optimizers hold and that nothing ever runs."""
    spare = defaultdict(list)
    for opt, course in history.courses.items():
        for param, idle in course.idle.items():
            if param not in course.trained and not idle.ran and not history.by_hand(param):
                spare[opt].append(param)
    return spare


def _reason(history: History, param: Param, opt: Opt, spare: dict[Opt, list[Param]]) -> Reason | None:
    if param.evaluating:  # a fixed measuring stick, such as a perceptual loss
        return None
    if param.origin == "forward":
        return "forward"
    if param.unregistered and param.origin != "given":
        return "unregistered"
    if any(old.shape == param.shape or param.origin == "fresh" for old in spare.get(opt, ())):
        return "replaced"
    if param.thawed:
        return "thawed"
    losses = history.orphans.keys()
    if any(param in loss.solo and not loss.tapped for loss in losses):
        return "solo"
    if param.origin == "given":
        return None
    if any(param in loss.measuring for loss in losses):
        return "doubtful"
    # Optimising an input through a fixed network, or thawing one group by group, leaves the rest out.
    return "fresh" if param.origin in ("fresh", "bare") and _trains_modules(opt) and not opt.grown else "doubtful"


def _fault(history: History, reason: Reason, opt: Opt, loss: Loss, params: set[Param]) -> Fault:
    remark, fix = _REMARKS[reason]
    first = min(params, key=lambda param: param.number)
    return Fault(
        "unowned",
        _SEVERITIES.get(reason, "error"),
        f"{loss.label} gives gradient to {named(params)}, which no optimizer has",
        fix,
        [
            Spot(first.made, "definition", remark),
            Spot(opt.made, "optimizer", f"makes {opt.name} without it"),
            Spot(loss.site, "backward", "computes its gradient"),
            Spot(history.course(opt).site, "step", "leaves it as it is"),
        ],
        loss.count,
        opt,
        params,
        loss,
    )
