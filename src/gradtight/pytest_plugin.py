"""`pytest --gradtight`. Every pytest run loads this module, so it imports the rest only when the flag is given."""

# So that a pytest too old to have these types still starts.
from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradtight").addoption(
        "--gradtight", action="store_true", help="audit each test, and fail those with gradient errors or warnings"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradtight_ignore(*rules): silence these rules under --gradtight; with none, skip the audit"
    )
    if config.getoption("gradtight"):
        from gradtight.in_process.pytest_audits import Audits

        config.pluginmanager.register(Audits(config.rootpath), "gradtight-audits")
