"""From one process's ledger to its report."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from gradtight.audit.events import Opt
from gradtight.audit.faults import Fault, listed, named, natural, networks
from gradtight.audit.judge import judge
from gradtight.audit.ledger.history import Course, History, Loss
from gradtight.audit.ledger.ledger import Ledger
from gradtight.audit.places import locate, locations
from gradtight.audit.record import EventSeen, Finding, LossSeen, OptimizerSeen, Report
from gradtight.probe.sites import Site

REPORT_IT = "that is a bug in gradtight: please report it, with your version of torch"
_PACKAGE = Path(__file__).parent.parent
_MOST_SHOWN = 64
_MOST_REMAKES = 3
_LONGEST_ITERATION = 200


def summarise(ledger: Ledger) -> Report:
    history = ledger.history
    _tell_apart(list(history.losses.values())[:_MOST_SHOWN])
    faults, failed_rules = judge(history)
    unchecked = _done_by_hand(history)
    if history.overflowed:
        unchecked.append("optimizers, parameters or patterns beyond the first few thousand, or long let go of")
    active = dict.fromkeys([*_without_remakes(history.courses), *(fault.opt for fault in faults if fault.opt)])
    seen = [loss for loss in history.losses.values() if loss.writes and loss.writes <= active.keys()]
    shown = dict.fromkeys([*seen[:_MOST_SHOWN], *(fault.loss for fault in faults if fault.loss)])
    ids = {loss: f"loss-{number}" for number, loss in enumerate(shown, 1)}
    if dozed := sum(course.unexamined for course in history.courses.values()):
        unchecked.append(f"{dozed:,} steps that repeated a known pattern, except for changes of that pattern")
    report = Report(
        findings=distinct(_finding(fault, ids, dozed > 0) for fault in faults),
        unchecked=unchecked,
        optimizers=[_optimizer(opt, history.course(opt)) for opt in active],
        losses=[_loss(loss, ids[loss]) for loss in shown],
        iteration=[
            EventSeen(kind, locate(site, kind) if site else None, _names(opts), ids.get(loss) if loss else None)
            for kind, site, opts, loss in ledger.timeline.iteration()[:_LONGEST_ITERATION]
        ],
    )
    report.withhold(f"{rule}; {REPORT_IT}" for rule in failed_rules)
    return report


def _done_by_hand(history: History) -> list[str]:
    # An Updater also assigns `.grad`, but only what its own backward gave.
    mixes = (mix for mix in history.mixes.values() if not _by_an_updater(mix.site))
    assigned = {mix.opt.name.partition("#")[0] for mix in mixes if any(part.loss is None for part in mix.params)}
    moved = {param for params in history.orphans.values() for param in params if history.by_hand(param)}
    moved -= history.hooked  # FSDP's gathered copies, whose shards an optimizer steps on
    lines = []
    if assigned:
        lines.append(f"the gradient that the program assigns for {listed(sorted(assigned, key=natural))}")
    if moved:
        lines.append(f"the updates of {named(moved)}, which no optimizer makes")
    return lines


def _by_an_updater(site: Site) -> bool:
    return any(Path(line.file).is_relative_to(_PACKAGE) for line in site.lines)


def _tell_apart(losses: list[Loss]) -> None:
    """Losses that pass through one helper all have its name for them, and differ in the line that calls it."""
    namesakes: dict[object, list[Loss]] = defaultdict(list)
    for loss in losses:
        namesakes[loss.name or loss.site.line].append(loss)
    for group in namesakes.values():
        for loss in group:
            own = (line for line in loss.site.lines if any(line not in other.site.lines for other in group))
            loss.caller = next((line.number for line in own if line.user), None)


def _without_remakes(courses: dict[Opt, Course]) -> list[Opt]:
    """An inner loop may make its optimizer anew each time. The first few stand for the rest."""
    made: Counter[object] = Counter()
    shown = []
    for opt, course in courses.items():
        key = opt.made, opt.name.partition("#")[0]
        made[key] += 1
        if (course.steps or course.waiting) and made[key] <= _MOST_REMAKES:
            shown.append(opt)
    return shown[:_MOST_SHOWN]


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The same lines at fault in another process, or for another optimizer made there, are one finding."""
    found: dict[object, Finding] = {}
    for finding in findings:
        lines = tuple((place.file, place.line) for place in finding.locations)
        name = (finding.optimizer or "").partition("#")[0]
        known = found.setdefault((finding.rule, finding.severity, name, lines), finding)
        known.parameters = sorted({*known.parameters, *finding.parameters}, key=natural)
    return list(found.values())


def _finding(fault: Fault, ids: dict[Loss, str], dozed: bool) -> Finding:
    return Finding(
        fault.rule,
        fault.severity,
        re.sub(r"(?<=\d) (steps|backward passes)\)$", r" examined \1)", fault.message) if dozed else fault.message,
        fault.fix,
        locations(fault.spots),
        fault.count,
        fault.opt.name if fault.opt else None,
        [param.name for param in fault.params],
        ids[fault.loss] if fault.loss else None,
    )


def _optimizer(opt: Opt, course: Course) -> OptimizerSeen:
    elements = sum(math.prod(param.shape) for param in opt.params)
    norms = [(step, norm if math.isfinite(norm) else None) for step, norm in course.norms]
    covered = networks(opt.params)
    return OptimizerSeen(
        opt.name, opt.kind, covered, len(opt.params), elements, course.steps + course.unexamined, course.skipped, norms
    )


def _loss(loss: Loss, key: str) -> LossSeen:
    feeds = {opt.name: count for opt, count in loss.used.items()}
    order = sorted((first.name, second.name) for first, second in loss.order)
    by_hand = _names(loss.read.keys() - loss.used.keys())
    place = locate(loss.site, "backward")
    return LossSeen(key, loss.label, place, loss.count, _names(loss.writes), feeds, by_hand, order)


def _names(opts: Iterable[Opt]) -> list[str]:
    return sorted((opt.name for opt in opts), key=natural)
