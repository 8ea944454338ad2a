"""An audit's report as SARIF 2.1.0, which code scanning services and editors read."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradtight.audit.record import Finding, Location, Report
from gradtight.audit.rules import NAMES
from gradtight.report import rule_pages, terminal

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "SRCROOT"


def render(report: Report) -> str:
    run = {
        "tool": {"driver": {"name": "gradtight", "version": version("gradtight"), "rules": list(map(_rule, NAMES))}},
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().removesuffix("/") + "/"}},
        "invocations": [_invocation(report)],
        "results": [_result(finding) for finding in report.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> dict[str, Any]:
    summary = _message(rule_pages.summary(name))
    page = {**_message(rule_pages.text(name)), "markdown": _message(rule_pages.markdown(name))["text"]}
    return {"id": name, "shortDescription": summary, "fullDescription": summary, "help": page}


def _invocation(report: Report) -> dict[str, Any]:
    """Without this, a program that crashed at once would look like one without faults.

    Code scanning takes no result from an unsuccessful run, so a run with a fault succeeds even if it crashed.
    """
    successful = report.verdict != "none"
    notices = [] if successful else [("error", terminal.verdict(report))]
    if successful and report.failure:
        notices.append(("warning", f"the program failed: {report.failure}"))
    notices += [("warning", f"unchecked: {line}") for line in report.unchecked]
    return {
        "executionSuccessful": successful,
        "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
    }


def _result(finding: Finding) -> dict[str, Any]:
    places = [_location(place) for place in finding.locations]
    return {
        "ruleId": finding.rule,
        "ruleIndex": NAMES.index(finding.rule),
        "level": finding.severity,
        "message": _message(f"{finding.message}. Fix: {finding.fix}."),
        "locations": places[:1],
        "relatedLocations": [{"id": number, **place} for number, place in enumerate(places[1:], 1)],
        "occurrenceCount": max(finding.count, 1),
        "partialFingerprints": {"gradtight/v1": finding.key},
        **({"suppressions": [{"kind": "external"}]} if finding.known else {}),
        "properties": {"optimizer": finding.optimizer, "parameters": finding.parameters},
    }


def _location(place: Location) -> dict[str, Any]:
    path = Path(place.file)
    relative = {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": _ROOT}
    physical: dict[str, Any] = {"artifactLocation": {"uri": path.as_uri()} if path.is_absolute() else relative}
    if place.line > 0:
        physical["region"] = {"startLine": place.line}
    return {"physicalLocation": physical, "message": _message(place.note or place.role)}


def _message(text: str) -> dict[str, str]:
    """A single brace would begin a placeholder."""
    return {"text": text.replace("{", "{{").replace("}", "}}")}
