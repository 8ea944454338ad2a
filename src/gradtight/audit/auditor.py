"""An audit of this process: the observer, feeding a ledger."""

from collections.abc import Callable

from gradtight.audit.ledger.ledger import Ledger
from gradtight.audit.observer.observer import Observer
from gradtight.audit.record import Report
from gradtight.audit.summary import REPORT_IT, summarise


class Auditor:
    def __init__(self, stepped: Callable[[], object] = lambda: None) -> None:
        self.ledger = Ledger()
        self.observer = Observer(self.ledger.fold, stepped)

    def report(self, error: BaseException | None, complete: bool) -> Report:
        self.ledger.history.complete = complete and error is None
        report = summarise(self.ledger)
        report.steps = self.observer.steps
        report.unchecked += self.observer.unchecked()
        report.withhold(f"{failure}; {REPORT_IT}" for failure in self.observer.failures())
        if error is not None:
            headline = next(iter(str(error).splitlines()), "")[:200]
            report.failure = f"{type(error).__name__}: {headline}".removesuffix(": ")
        return report
