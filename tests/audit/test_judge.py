import json
import subprocess
import sys
from pathlib import Path

import pytest

from gradtight.audit import rules
from gradtight.audit.events import OptimizerStep
from gradtight.audit.faults import Fault
from gradtight.audit.judge import REPORT_IT, RULES, judge_processes
from gradtight.audit.record import Finding, Report
from gradtight.audit.rule import Rule
from gradtight.audit.summary import summarise
from tests.audit.story import Story, network, optimizer


def never_cleared(steps=4, between=lambda story: None):
    story, net = Story(), network("net")
    opt = optimizer("opt", net)
    for _ in range(steps):
        story.backward(10, net)
        story.step(11, opt, norm=1.0)
        between(story)
    return story


def test_every_folder_is_in_the_list():
    folders = {page.parent.name for page in Path(rules.__file__).parent.glob("*/__init__.py")}
    assert folders == set(map(rules.folder_of, rules.NAMES))


def test_a_failing_rule_is_listed_and_the_others_run(monkeypatch):
    monkeypatch.setattr(RULES["leak"], "faults", lambda rule: 1 / 0)
    report = Report()
    assert [fault.rule for fault in never_cleared().judge.faults(report)] == ["stale-grad"]
    assert report.withheld == [f"the rule leak, which failed: ZeroDivisionError: division by zero; {REPORT_IT}"]


def test_judging_during_the_run_changes_nothing():
    def report(story):
        return summarise(story.ledger, story.judge)

    assert report(never_cleared(between=report)) == report(never_cleared())


@pytest.mark.parametrize(("method", "left"), [("explains", "new"), ("is_explained_by", "stale-grad")])
def test_a_new_rule_can_explain_an_old_one_or_give_way_to_it(monkeypatch, method, left):
    class New(Rule):
        def faults(self):
            yield Fault("warning", "", "", [])

    setattr(New, method, lambda self, own, other: other.rule == "stale-grad")
    monkeypatch.setitem(RULES, "new", New)
    assert [fault.rule for fault in never_cleared().faults()] == [left]


def test_a_rule_judges_the_states_of_all_processes(monkeypatch):
    class Uneven(Rule):
        def start(self):
            self.steps = []
            self.ledger.subscribe(OptimizerStep, self.steps.append)

        def state(self):
            return len(self.steps)

        @staticmethod
        def findings(states):
            yield Finding("uneven", "error", str(dict(states)), "", [])

    monkeypatch.setitem(RULES, "uneven", Uneven)
    report = Report()
    states = [json.loads(json.dumps(never_cleared(steps).judge.states(report))) for steps in (3, 0, 5)]
    judge_processes(list(enumerate(states)), report)
    assert [finding.message for finding in report.findings] == ["{0: 3, 2: 5}"]


def test_the_rules_and_the_merging_need_no_torch():
    code = "import sys, gradtight as gt; from gradtight.audit import merge; print('torch' in sys.modules, gt.audit)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.startswith("False <function audit")
