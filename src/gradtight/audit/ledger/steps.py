"""The ledger's tallies of steps: what each was made of, and which parameters it had nothing for."""

import math
from collections import defaultdict
from collections.abc import Iterable

from gradtight.audit.events import GradientSample, Opt, OptimizerStep, Param, Params
from gradtight.audit.ledger.contributions import Deposit, added, dot
from gradtight.audit.ledger.history import Course, History, Idle, Loss, Mix, NonFinite, Opts, Part
from gradtight.probe.sites import Site

_MEASURES_KEPT = 64
_NORMS_KEPT = 256


class StepBook:
    def __init__(self, history: History) -> None:
        self.last_loss: Loss | None = None
        self.cleared: set[Opt] = set()
        self._history = history
        self._stepped: set[Opt] = set()
        """Since the last backward."""
        self._recent: dict[Loss, None] = {}
        self._params: dict[Opt, tuple[list[Param], Params]] = {}
        self._supplied: dict[Opt, set[Param]] = defaultdict(set)
        self._ran: dict[Opt, set[Param]] = defaultdict(set)

    def params_of(self, opt: Opt) -> Params:
        known = self._params.get(opt)
        if known is None or known[0] is not opt.params:
            known = self._params[opt] = opt.params, frozenset(opt.params)
        return known[1]

    def turn(self, site: Site, writes: Opts) -> Opts:
        same_line = self.last_loss is not None and self.last_loss.site is site and self.last_loss.writes == writes
        return frozenset(self._stepped) if same_line and self._stepped < writes else frozenset()

    def wrote(self, loss: Loss | None, params: Params) -> None:
        if loss:
            self.last_loss = loss
            self._recent[loss] = None
            if len(self.cleared) == 1 and not self._stepped:
                loss.primed.update(self.cleared)
            self._stepped.clear()
            self.cleared.clear()
        for opt in loss.writes if loss else frozenset().union(*{param.owners for param in params}):
            self._supplied[opt] |= self.params_of(opt) & params
            if loss:
                self._history.course(opt).waiting[loss] += 1

    def ran(self, params: Iterable[Param]) -> None:
        for param in params:
            for opt in param.owners:
                self._ran[opt].add(param)

    def stepped(self, step: OptimizerStep, deposits: list[Deposit]) -> None:
        course = self._history.course(step.opt)
        self._stepped.add(step.opt)
        self._mix(step, deposits)
        for deposit in deposits:
            if step.opt not in deposit.used_by:
                deposit.used_by |= {step.opt}
                if deposit.loss:
                    deposit.loss.used[step.opt] += deposit.count
                    deposit.loss.used_at_once[step.opt] += deposit.latest
        if step.non_finite:
            course.non_finite = course.non_finite or NonFinite(
                course.steps + course.unexamined,
                step.site,
                self.last_loss,
                step.non_finite,
                step.culprit,
                self._history.steps,
            )
            course.non_finite.count += 1
        course.searches |= step.again
        if not step.again:
            self._idle(step, course, deposits)
            self._count(step, course, empty=not deposits)

    def forget(self, thing: Opt | Param) -> None:
        if isinstance(thing, Opt):
            for known in (self._params, self._supplied, self._ran):
                known.pop(thing, None)

    def _count(self, step: OptimizerStep, course: Course, empty: bool) -> None:
        self._history.steps += 1
        if step.norm is not None and course.steps % course.norm_stride == 0:
            course.norms.append((course.steps + course.unexamined, step.norm))
            if len(course.norms) > _NORMS_KEPT:
                course.norm_stride *= 2
                course.norms = course.norms[::2]
        course.steps += 1
        course.first_step = course.first_step or self._history.steps
        course.skipped += step.skipped
        course.skipped_in_a_row = course.skipped_in_a_row + 1 if step.skipped else 0
        course.culprit = (step.culprit or course.culprit) if step.skipped else None
        course.empty += empty
        course.empty_in_a_row = course.empty_in_a_row + 1 if empty else 0
        course.site, course.trainable, course.last_step = step.site, step.trainable, self._history.steps
        course.last_loss = self.last_loss
        if self.last_loss:
            course.follows[self.last_loss] += 1
        for loss in self._recent:
            course.preceded[loss] += 1
        self._recent.clear()
        course.longest_wait = max(course.longest_wait, sum(course.waiting.values()))
        course.waiting.clear()

    def _idle(self, step: OptimizerStep, course: Course, deposits: list[Deposit]) -> None:
        supplied, ran = self._supplied.pop(step.opt, set()), self._ran.pop(step.opt, set())
        for deposit in deposits:
            supplied |= deposit.params
        course.trained |= supplied
        for param in course.idle.keys() & supplied if course.idle else ():
            course.longest_idle[param] = max(course.longest_idle[param], course.idle.pop(param).steps)
        for param in step.trainable - supplied:
            idle = course.idle.get(param) or course.idle.setdefault(param, Idle())
            idle.steps += 1
            idle.traced += step.traced
            idle.ran += param in ran

    def _mix(self, step: OptimizerStep, deposits: list[Deposit]) -> None:
        parts = [Part(deposit.loss, _state(deposit, step.opt)) for deposit in deposits]  # type: ignore[arg-type]
        key = step.opt, step.site, frozenset(parts)
        mix = self._history.mixes.get(key)
        if mix is None:
            mix = self._history.mixes[key] = Mix(step.opt, step.site, {part: set() for part in parts})
        mix.count += 1
        if len(mix.params) == 1 and parts[0].state == "fresh":
            return
        own = self.params_of(step.opt)
        sketches: dict[Part, list[GradientSample]] = defaultdict(list)
        for part, deposit in zip(parts, deposits, strict=True):
            mix.params[part] |= deposit.params & own
            if deposit.sketch:
                sketches[part].append({p: v for p, v in deposit.sketch.items() if p in deposit.params})
        if parts and all(deposit.sketch for deposit in deposits):
            _measure(mix, {part: added(found) for part, found in sketches.items()})


def _state(deposit: Deposit, opt: Opt) -> str:
    if opt in deposit.used_by:
        return "stale"
    return "second-hand" if deposit.used_by else "fresh"


def _measure(mix: Mix, sketches: dict[Part, GradientSample]) -> None:
    if not all(math.isfinite(values.sum()) for sketch in sketches.values() for values in sketch.values()):
        return
    norms = {part: math.sqrt(dot(sketch, sketch)) for part, sketch in sketches.items()}
    if total := sum(norms.values()):
        for part, norm in norms.items():
            mix.shares[part] = [*mix.shares[part][-_MEASURES_KEPT:], norm / total]
    if len(sketches) == 2 and all(norms.values()):
        mix.cosines = [*mix.cosines[-_MEASURES_KEPT:], dot(*sketches.values()) / math.prod(norms.values())]
