"""`gradtight.audit()`: an audit of a `with` block, for notebooks and tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradtight.audit.auditor import Auditor
from gradtight.audit.record import Report
from gradtight.audit.silencing import Silencing
from gradtight.launch.others import Surroundings
from gradtight.report import terminal


class BlockReport(Report):
    """A report that prints as the command's does, and shows its pictures in a notebook."""

    def __repr__(self) -> str:
        return terminal.render(self)

    def _repr_html_(self) -> str:
        from gradtight.report.html import pages

        return pages.audit(self, whole=False)


@contextmanager
def audited(silencing: Silencing | None = None) -> Iterator[Report]:
    silencing = silencing or Silencing.find(Path.cwd())
    report = BlockReport()
    others = Surroundings()
    auditor = Auditor(others.threads.add_current)

    def finish(error: BaseException | None) -> None:
        auditor.observer.close()
        others.close()
        vars(report).update(vars(auditor.report(error, complete=True)))
        if others.other_ranks or others.children:
            report.unchecked.append("other ranks or child processes, which only `gradtight audit` sees")
        report.withhold(others.failures)
        silencing.apply(report)

    try:
        auditor.observer.find_existing()
        yield report
    except BaseException as error:
        finish(error)
        raise
    finish(None)
