"""The rate of each step. It is a plain number, so it is read at steps that sampling skips as well."""

from weakref import WeakKeyDictionary

from gradtight.audit.observer.probe import LiveStep, Observed, Probe
from gradtight.audit.observer.registry import Owner, gradient_of
from gradtight.audit.rules.zero_lr import Rates
from gradtight.probe.steps import groups_of, rate_of, rates_are_on_host


class RateProbe(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._rates: WeakKeyDictionary[Owner, Rates] = WeakKeyDictionary()

    def step_ready(self, step: LiveStep) -> None:
        if step.call.skipped or step.call.rounds > 1 or not step.leaves:
            return
        groups = groups_of(step.call.optimizer)
        if not (self.observed.sampling.full_trace or rates_are_on_host(groups)):
            return
        used = [group for group in groups if any(gradient_of(weight) is not None for weight in group["params"])]
        found = [rate for group in used if (rate := rate_of(group)) is not None]
        if not found or len(found) < len(used):
            return
        if step.owner not in self._rates:
            # A scheduler leaves here the rate that it scales.
            planned = max(rate_of(group, "initial_lr") or 0.0 for group in used)
            self._rates[step.owner] = Rates(step.owner.opt, step.call.site, peak=planned)
            self.observed.emit(self._rates[step.owner])
        self._rates[step.owner].add(max(found), step.call.site, self.observed.steps)
