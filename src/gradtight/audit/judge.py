"""Running the rules over a history, and keeping one finding for each root cause."""

from gradtight.audit.faults import Fault
from gradtight.audit.ledger.history import History
from gradtight.audit.record import SEVERITIES
from gradtight.audit.rules import RULES


def judge(history: History) -> tuple[list[Fault], list[str]]:
    """The faults, gravest first, and a sentence for each rule that could not be run."""
    faults: list[Fault] = []
    unchecked = []
    for name, check in RULES.items():
        try:
            faults += check(history)
        except Exception as error:
            unchecked.append(f"the rule {name}, which failed: {type(error).__name__}: {error}")
    causes = [fault for fault in faults if fault.severity != "note"]
    roots = [fault for fault in faults if not any(c is not fault and _explains(c, fault) for c in causes)]
    return sorted(roots, key=lambda fault: SEVERITIES.index(fault.severity)), unchecked


def _explains(cause: Fault, effect: Fault) -> bool:
    same_opt, same_loss = cause.opt is effect.opt, cause.loss is effect.loss
    match cause.rule, effect.rule:
        case "stale-grad", "leak":
            return same_opt and set(effect.params) <= set(cause.params)
        case "leak", "leak":
            return same_opt and effect.severity == "note"
        case "leak", "lost-grad":
            return same_opt and same_loss
        case "unreached", "dead-term":
            return not cause.cuts.isdisjoint(effect.cuts) and same_opt
        case (("unreached" | "dead-term" | "never-stepped"), "lost-grad"):
            return same_loss and (cause.rule != "unreached" or not (effect.loss and effect.loss.used))
        case "never-stepped", "stale-grad":
            return any(spot.site is effect.spots[0].site for spot in cause.spots)
        case "unowned", "unreached":
            return same_opt and not effect.cuts and effect.spots[0].role == "definition"
        case "unowned", "clip":
            return set(effect.params) <= set(cause.params)
        case _, "wasted-grad":
            return same_loss or not set(effect.params).isdisjoint(cause.params)
    return False
