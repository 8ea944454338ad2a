import json

import pytest

from gradtight.audit.record import Finding, Location, Report
from gradtight.report import sarif
from tests.report.records import leaking_gan


def run_of(report):
    log = json.loads(sarif.render(report))
    assert log["version"] == "2.1.0"
    return log["runs"][0]


def test_a_finding_is_a_result_at_its_lines():
    run = run_of(leaking_gan())
    (result,) = run["results"]
    assert (result["ruleId"], result["level"], result["occurrenceCount"]) == ("leak", "error", 11)
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == "leak"
    assert "zero_grad()" in result["message"]["text"]
    places = [place["physicalLocation"] for place in result["locations"] + result["relatedLocations"]]
    assert [place["region"]["startLine"] for place in places] == [p.line for p in leaking_gan().findings[0].locations]
    assert places[0]["artifactLocation"]["uri"].endswith("examples/leaking_gan.py")
    assert run["invocations"][0]["executionSuccessful"]


@pytest.mark.parametrize(
    ("file", "line", "uri"),
    [
        ("my runs/é#1.py", 3, "my%20runs/%C3%A9%231.py"),
        ("/opt/a b.py", 3, "file:///opt/a%20b.py"),
        ("\udcff.py", 3, "%FF.py"),
        ("<unknown>", 0, "%3Cunknown%3E"),
    ],
)
def test_any_file_name_is_a_uri(file, line, uri):
    report = Report(findings=[Finding("clip", "note", "a {b}", "c", [Location(file, line, "clip")])])
    (result,) = run_of(report)["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], "region" in place) == (uri, line > 0)
    assert result["message"]["text"] == "a {{b}}. Fix: c."


def test_a_fault_that_crashed_the_program_is_a_successful_analysis():
    report = leaking_gan()
    report.failure = "KeyError"
    (invocation,) = run_of(report)["invocations"]
    assert invocation["executionSuccessful"]
    assert "KeyError" in invocation["toolExecutionNotifications"][0]["message"]["text"]


@pytest.mark.parametrize("report", [Report(unchecked=["x"]), Report(steps=3, failure="KeyError", unchecked=["x"])])
def test_no_verdict_is_no_success(report):
    (invocation,) = run_of(report)["invocations"]
    assert not invocation["executionSuccessful"]
    assert [notice["level"] for notice in invocation["toolExecutionNotifications"]] == ["error", "warning"]
