"""The audit of each test under `pytest --gradtight`, from the setup of its fixtures to its last line."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from gradtight.audit.record import Report
from gradtight.audit.silencing import Silencing
from gradtight.diff.compare.wording import count
from gradtight.errors import GradtightError
from gradtight.in_process.block import audited
from gradtight.report import rule_pages, terminal
from gradtight.report.style import plain

_AUDIT = pytest.StashKey[tuple[Report, ExitStack]]()


class Audits:
    def __init__(self, root: Path) -> None:
        try:
            self._silencing = Silencing.find(root)
        except GradtightError as error:
            raise pytest.UsageError(f"gradtight: {error}") from error
        self._steps: dict[str, int] = {}
        self._remarks: dict[str, None] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        silenced = [_rules(marker) for marker in item.iter_markers("gradtight_ignore")]
        if all(silenced):
            ignore = self._silencing.ignore.union(*silenced)
            stack = ExitStack()
            item.stash[_AUDIT] = stack.enter_context(audited(replace(self._silencing, ignore=ignore))), stack
        yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if _AUDIT not in item.stash:
            return (yield)
        report, stack = item.stash[_AUDIT]
        with _beside_a_failure(item, report), stack:
            yield
        if report.problems or report.withheld:
            pytest.fail(terminal.render(report), pytrace=False)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if call.when == "call" and _AUDIT in item.stash:
            report = item.stash[_AUDIT][0]
            notes = [f"note[{f.rule}]: {f.message}" for f in report.findings if f.severity == "note"]
            # Plain data on a test's report also travels from pytest-xdist's workers.
            vars(outcome)["gradtight"] = report.steps, notes + [f"unchecked: {line}" for line in report.unchecked]
        return outcome

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if _AUDIT in item.stash:
            item.stash[_AUDIT][1].close()  # still open if the setup failed or skipped
            del item.stash[_AUDIT]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "gradtight"):
            self._steps[report.nodeid], remarks = report.gradtight
            self._remarks |= dict.fromkeys(f"{report.nodeid}: {remark}" for remark in remarks if report.passed)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        terminalreporter.section("gradtight")
        for remark in self._remarks:
            terminalreporter.line(plain(remark))
        stepped = sum(steps > 0 for steps in self._steps.values())
        terminalreporter.line(f"audited {count(len(self._steps), 'test')}; {stepped} took optimizer steps")


def _rules(marker: pytest.Mark) -> tuple[str, ...]:
    if marker.kwargs.keys() - {"reason"}:
        pytest.fail("gradtight_ignore takes the names of rules, and reason=", pytrace=False)
    try:
        for rule in marker.args:
            rule_pages.check_name(rule)
    except GradtightError as error:
        raise pytest.fail.Exception(f"gradtight_ignore: {error}", pytrace=False) from None
    return marker.args


@contextmanager
def _beside_a_failure(item: pytest.Item, report: Report) -> Generator[None, None, None]:
    """A test that fails by itself keeps its own error, which the findings may explain."""
    try:
        yield
    except BaseException:
        if report.findings:
            item.add_report_section("call", "gradtight", terminal.render(report))
        raise
