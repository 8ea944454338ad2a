import json
from dataclasses import replace
from pathlib import Path

import pytest

from gradtight.audit.baseline import Baseline
from gradtight.audit.record import Finding, Location, Report
from gradtight.errors import GradtightError
from gradtight.report import json_file, sarif, terminal
from gradtight.report.html import pages

RELEASED = Path(__file__).parent / "format-1" / "leaking_gan.json"


def at(source, line=3):
    return [Location("train.py", line, "backward", source=source)]


LEAK = Finding("leak", "warning", "it leaks", "mend it", at("a.backward()"), 5, "opt", ["net.weight", "net.bias"])
BARE = replace(LEAK, optimizer=None, parameters=[])


def judged(known, *found):
    report = Report(steps=8, findings=[replace(finding) for finding in found])
    Baseline(known).apply(report)
    return report


@pytest.mark.parametrize(
    ("known", "found", "verdict"),
    [
        (LEAK, replace(LEAK, locations=at("b.backward()", 70), count=9, message="other words"), "clean"),
        (LEAK, replace(LEAK, parameters=["net.bias", "net.weight"]), "clean"),
        (replace(LEAK, severity="error"), LEAK, "clean"),
        (replace(LEAK, optimizer="self"), LEAK, "clean"),
        (BARE, replace(BARE, locations=at("a.backward()", 70)), "clean"),
        (LEAK, replace(LEAK, rule="clip"), "faulty"),
        (LEAK, replace(LEAK, optimizer="opt_d"), "faulty"),
        (LEAK, replace(LEAK, parameters=[*LEAK.parameters, "head.bias"]), "faulty"),
        (replace(LEAK, severity="note"), LEAK, "faulty"),
        (BARE, replace(BARE, locations=at("b.backward()")), "faulty"),
        (replace(LEAK, test="test_a"), replace(LEAK, test="test_b"), "faulty"),
    ],
)
def test_what_is_known_and_what_is_new(known, found, verdict):
    assert judged([known], found).verdict == verdict


def test_a_second_fault_with_the_same_key_is_new():
    second = replace(LEAK, locations=at("b.backward()"))
    assert judged([LEAK], second, LEAK).problems == [second]


def test_a_known_finding_is_listed_everywhere_and_keeps_its_fingerprint(tmp_path):
    report = judged([LEAK], replace(LEAK, locations=at("a.backward()", 70)))
    text = terminal.render(report)
    assert "known[leak]: it leaks (train.py:70)" in text
    assert text.endswith("no new faults in 8 optimizer steps (1 known)\n")
    assert "known[leak]" in pages.audit(report)
    (before,), (after,) = (json.loads(sarif.render(r))["runs"][0]["results"] for r in (judged([], LEAK), report))
    assert before["partialFingerprints"] == after["partialFingerprints"] == {"gradtight/v1": LEAK.key}
    assert ("suppressions" in before, "suppressions" in after) == (False, True)

    # As a Windows shell saves it, and as the next baseline.
    (tmp_path / "next.json").write_text(json_file.render(report), encoding="utf-16")
    assert judged(Baseline.read(tmp_path / "next.json").findings, LEAK).verdict == "clean"


def test_a_known_fault_that_is_still_spreading_is_not_called_new_early():
    assert Baseline([LEAK]).may_come_to_cover(replace(LEAK, parameters=["net.bias"]))
    assert not Baseline([LEAK]).may_come_to_cover(replace(LEAK, parameters=["head.bias"]))


@pytest.mark.parametrize(
    "content",
    [
        None,
        "",
        "[]",
        "[" * 100_000,
        '{"format": 1, "same": true}',
        RELEASED.read_text()[:300],
        RELEASED.read_text().replace('"format": 1', '"format": 9'),
        RELEASED.read_text().replace('"error"', '"fatal"'),
        RELEASED.read_text().replace('"disc.0.weight"', "4"),
    ],
    ids=["missing", "empty", "list", "deep", "a diff's", "cut off", "newer", "severity", "parameter"],
)
def test_a_bad_file_gets_one_sentence(tmp_path, content):
    if content is not None:
        (tmp_path / "old.json").write_text(content)
    with pytest.raises(GradtightError, match=r"\Acannot use .*old.json as a baseline: [^\n]+\Z"):
        Baseline.read(tmp_path / "old.json")
