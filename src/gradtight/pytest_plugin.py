"""`pytest --gradtight`. Every pytest run loads this module, so it imports the rest only when the flag is given."""

# So that a pytest too old to have these types still starts.
from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradtight")
    group.addoption(
        "--gradtight", action="store_true", help="audit each test, and fail those with gradient errors or warnings"
    )
    group.addoption("--gradtight-json", metavar="PATH", help="with --gradtight, write all tests' findings as JSON")
    group.addoption(
        "--gradtight-baseline", metavar="REPORT", help="an earlier --gradtight-json report, whose findings fail nothing"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradtight_ignore(*rules): silence these rules under --gradtight; with none, skip the audit"
    )
    if config.getoption("gradtight"):
        from gradtight.in_process.pytest_audits import Audits

        config.pluginmanager.register(Audits(config), "gradtight-audits")
    elif config.getoption("gradtight_json"):
        raise pytest.UsageError("--gradtight-json needs --gradtight")
