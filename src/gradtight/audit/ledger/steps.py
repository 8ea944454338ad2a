"""The statistics of steps: what each was made of, and which parameters it had nothing for."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from gradtight.audit.events import Forward, GradientSample, Opt, OptimizerStep, Opts, Param, Params
from gradtight.audit.ledger.contributions import Contribution, summed
from gradtight.audit.ledger.history import History, Idle, LossHistory, OptimizerHistory, Source, StepSources, owners_of
from gradtight.probe.sites import Site

# Enough for a steady mean, and for a report's chart.
_MEASURES_KEPT = 64
_NORMS_KEPT = 256


@dataclass
class _SinceStep:
    """One optimizer's parameters that have had gradient, and that have run in a forward, since its last step."""

    written: set[Param] = field(default_factory=set)
    ran: set[Param] = field(default_factory=set)


class StepStatistics:
    def __init__(self, history: History) -> None:
        self._history = history
        self._cleared: set[Opt] = set()
        self._stepped: set[Opt] = set()
        """Both since the last backward."""
        self._recent: dict[LossHistory, None] = {}
        """The losses since any optimizer's last step, in their order."""
        self._since_step: dict[Opt, _SinceStep] = defaultdict(_SinceStep)
        self._params: dict[Opt, tuple[list[Param], Params]] = {}

    def params_of(self, opt: Opt) -> Params:
        """As a set, made again only when the optimizer has a new list."""
        known = self._params.get(opt)
        if known is None or known[0] is not opt.params:
            known = self._params[opt] = opt.params, frozenset(opt.params)
        return known[1]

    def turn(self, site: Site, writes: Opts) -> Opts:
        """Who has stepped since the last backward, if that came from the same line and some have not."""
        last = self._history.last_loss
        same_line = last is not None and last.site is site and last.writes == writes
        return frozenset(self._stepped) if same_line and self._stepped < writes else frozenset()

    def wrote(self, loss: LossHistory, params: Params) -> None:
        self._history.last_loss = loss
        self._recent[loss] = None
        if len(self._cleared) == 1 and not self._stepped:
            loss.cleared_for.update(self._cleared)
        self._stepped.clear()
        self._cleared.clear()
        for opt in loss.writes:
            self._since_step[opt].written |= self.params_of(opt) & params
            self._history.of(opt).waiting[loss] += 1

    def assigned(self, params: Params) -> None:
        for opt in owners_of(params):
            self._since_step[opt].written |= self.params_of(opt) & params

    def cleared(self, opt: Opt, site: Site | None) -> None:
        stats = self._history.of(opt)
        stats.cleared_at = site or stats.cleared_at
        stats.clears += 1
        self._cleared.add(opt)

    def ran(self, forward: Forward) -> None:
        for param in forward.used:
            for opt in param.owners:
                self._since_step[opt].ran.add(param)

    def stepped(self, step: OptimizerStep, contributions: list[Contribution]) -> None:
        stats = self._history.of(step.opt)
        self._stepped.add(step.opt)
        self._note_sources(step, contributions)
        for contribution in contributions:
            if step.opt not in contribution.used_by:
                contribution.used_by |= {step.opt}
                if contribution.loss:
                    contribution.loss.used[step.opt] += contribution.count
                    contribution.loss.used_at_once[step.opt] += contribution.latest
        if not step.again:
            self._note_idle(step, stats, contributions)
            self._count(step, stats, empty=not contributions)

    def forget(self, opt: Opt) -> None:
        self._params.pop(opt, None)
        self._since_step.pop(opt, None)

    def _count(self, step: OptimizerStep, stats: OptimizerHistory, empty: bool) -> None:
        history = self._history
        history.steps += 1
        if step.norm is not None and stats.steps % stats.norm_stride == 0:
            stats.norms.append((stats.steps + stats.unexamined, step.norm))
            if len(stats.norms) > _NORMS_KEPT:
                stats.norm_stride *= 2
                stats.norms = stats.norms[::2]
        stats.steps += 1
        stats.first_step = stats.first_step or history.steps
        stats.skipped += step.skipped
        stats.empty += empty
        stats.empty_in_a_row = stats.empty_in_a_row + 1 if empty else 0
        stats.site, stats.trainable, stats.last_step = step.site, step.trainable, history.steps
        stats.last_loss = history.last_loss
        if history.last_loss:
            stats.follows[history.last_loss] += 1
        for loss in self._recent:
            stats.preceded[loss] += 1
        self._recent.clear()
        stats.longest_wait = max(stats.longest_wait, stats.waiting.total())
        stats.waiting.clear()

    def _note_idle(self, step: OptimizerStep, stats: OptimizerHistory, contributions: list[Contribution]) -> None:
        since = self._since_step[step.opt]
        for contribution in contributions:
            since.written |= contribution.params
        stats.trained |= since.written
        if stats.idle:
            for param in stats.idle.keys() & since.written:
                stats.longest_idle[param] = max(stats.longest_idle[param], stats.idle.pop(param).steps)
        for param in step.trainable - since.written:
            idle = stats.idle.get(param) or stats.idle.setdefault(param, Idle())
            idle.steps += 1
            idle.traced += step.traced
            idle.ran += param in since.ran
        since.written.clear()
        since.ran.clear()

    def _note_sources(self, step: OptimizerStep, contributions: list[Contribution]) -> None:
        found = [_source(contribution, step.opt) for contribution in contributions]
        table, key = self._history.step_sources, (step.opt, step.site, frozenset(found))
        sources = table.get(key) or self._history.add_pattern(
            table, key, StepSources(step.opt, step.site, {source: set() for source in found})
        )
        sources.count += 1
        if len(sources.params) == 1 and found[0].state == "fresh":
            return
        own = self.params_of(step.opt)
        samples: dict[Source, list[GradientSample]] = defaultdict(list)
        for source, contribution in zip(found, contributions, strict=True):
            sources.params[source] |= contribution.params & own
            if contribution.sample:
                samples[source].append({p: v for p, v in contribution.sample.items() if p in contribution.params})
        if found and all(contribution.sample for contribution in contributions):
            _measure(sources, {source: summed(parts) for source, parts in samples.items()})


def _source(contribution: Contribution, opt: Opt) -> Source:
    if opt in contribution.used_by:
        return Source(contribution.loss, "stale")
    return Source(contribution.loss, "second-hand" if contribution.used_by else "fresh")


def _measure(sources: StepSources, samples: dict[Source, GradientSample]) -> None:
    if not all(math.isfinite(values.sum()) for sample in samples.values() for values in sample.values()):
        return
    norms = {source: math.sqrt(_dot(sample, sample)) for source, sample in samples.items()}
    if total := sum(norms.values()):
        for source, norm in norms.items():
            sources.shares[source] = [*sources.shares[source][-_MEASURES_KEPT:], norm / total]
    if len(samples) == 2 and all(norms.values()):
        sources.cosines = [*sources.cosines[-_MEASURES_KEPT:], _dot(*samples.values()) / math.prod(norms.values())]


def _dot(first: GradientSample, second: GradientSample) -> float:
    return math.fsum(float(values @ second[param]) for param, values in first.items() if param in second)
