"""Cases on two ranks. Only the command merges ranks, so all the cases of a kind run under one command."""

import functools
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from gradtight.audit.record import Report
from tests.audit.generalisation import examiner
from tests.audit.generalisation.cases import replicas
from tests.ranks import on_ranks

CASES = examiner.cases_of(replicas)
PAIRS = [case for case in CASES if examiner.is_pair(case)]


@functools.cache
def digests(fault):
    """Each case's weights on each rank."""
    found = {}
    for case in PAIRS if fault else CASES:
        weights = on_ranks(2, examiner.weights_after, case, *[fault] * examiner.is_pair(case))
        found[case.__name__] = [hashlib.sha256(b"".join(rank)).hexdigest() for rank in weights]
    return found


def audited(fault, folder):
    command = [sys.executable, "-m", "gradtight", "audit", "--json", folder / "report.json", "-m", __name__, str(fault)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return json.loads(done.stdout), Report.from_dict(json.loads((folder / "report.json").read_text())), done.stderr


def test_correct_replicas_are_left_in_peace(tmp_path):
    weights, report, text = audited(False, tmp_path)
    assert report.verdict == "clean", text
    examiner.check_probes(report)
    assert weights == digests(False)


def test_faulty_replicas_are_found(tmp_path, subtests):
    weights, report, text = audited(True, tmp_path)
    print(text)
    for case in PAIRS:
        with subtests.test(case.__name__):
            assert weights[case.__name__] != digests(False)[case.__name__]
            rules, lines = examiner.expectation(case)
            examiner.check_found(report, rules, replicas.__file__, lines)


if __name__ == "__main__":
    print(json.dumps(digests(sys.argv[1] == "True")))
