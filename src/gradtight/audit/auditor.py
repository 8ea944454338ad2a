"""An audit of this process: the observer feeds the ledger, and that the rules."""

from collections.abc import Callable
from typing import Any

from gradtight.audit import rules
from gradtight.audit.judge import REPORT_IT, Judge, judge_processes
from gradtight.audit.ledger.ledger import Ledger
from gradtight.audit.observer.observer import Observer
from gradtight.audit.observer.probe import Probe
from gradtight.audit.observer.trace.stale import StaleWeightsProbe
from gradtight.audit.record import Report
from gradtight.audit.summary import summarise

# An error's first line may hold a whole tensor.
_LONGEST_HEADLINE = 200


class Auditor:
    def __init__(self, stepped: Callable[[], object] = lambda: None) -> None:
        self.ledger = Ledger()
        self._judge = Judge(self.ledger)
        self.observer = Observer(self.ledger.record, stepped, [StaleWeightsProbe, *rules.probe_classes(Probe)])

    def report(self, error: BaseException | None, complete: bool) -> Report:
        """The whole report, for a program of this one process."""
        report, states = self.partial_report(error, complete)
        judge_processes([(0, states)], report)
        return report

    def partial_report(self, error: BaseException | None, complete: bool) -> tuple[Report, dict[str, Any]]:
        """What this process shows by itself, and the rules' states, to be judged with those of the others."""
        self.ledger.history.complete = complete and error is None and not self.observer.captures.gave_up
        report = summarise(self.ledger, self._judge)
        if self.observer.captures.gave_up:
            # A warm-up may leave out the step, which then runs only in the graph.
            waiting = {seen.name for seen in report.optimizers if not seen.steps}
            report.findings = [finding for finding in report.findings if finding.optimizer not in waiting]
        states = self._judge.states(report)
        report.steps = self.observer.steps
        report.unchecked += self.observer.unchecked()
        report.withhold(f"{failure}; {REPORT_IT}" for failure in self.observer.failures())
        if error is not None:
            headline = next(iter(str(error).splitlines()), "")[:_LONGEST_HEADLINE]
            report.failure = f"{type(error).__name__}: {headline}".removesuffix(": ")
        return report, states
