"""The rules that look at values. Each fault gets one finding, of its own rule."""

import pytest

from tests.audit.generalisation import examiner
from tests.audit.generalisation.cases import values

CASES = examiner.cases_of(values)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("case", CASES)
def test_a_correct_program_is_left_in_peace(case):
    examiner.check_correct(case)


@pytest.mark.parametrize("case", list(filter(examiner.is_pair, CASES)))
def test_a_fault_is_found_once_at_its_line(case):
    report = examiner.check_faulty(case)
    assert len(report.problems) == 1, report
