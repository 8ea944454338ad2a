"""An audit of this process: the observer, feeding a ledger."""

from collections.abc import Callable

from gradtight.audit.ledger.ledger import Ledger
from gradtight.audit.observer.nan_origin import NanOriginProbe
from gradtight.audit.observer.nan_weights import NanWeights
from gradtight.audit.observer.observer import Observer
from gradtight.audit.observer.replicas import Replicas
from gradtight.audit.observer.schedulers import Schedulers
from gradtight.audit.observer.trace.stale import StaleWeightsProbe
from gradtight.audit.record import Report
from gradtight.audit.summary import REPORT_IT, summarise


class Auditor:
    def __init__(self, stepped: Callable[[], object] = lambda: None) -> None:
        self.ledger = Ledger()
        self.observer = Observer(
            self.ledger.fold, stepped, [NanWeights, NanOriginProbe, StaleWeightsProbe, Replicas, Schedulers]
        )
        self.replicas = next(probe for probe in self.observer.probes if isinstance(probe, Replicas))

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
