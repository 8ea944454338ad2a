"""When "no faults" may be said, and in which words."""

import json
import subprocess
import sys

import pytest
import torch

import gradtight as gt
from gradtight.audit.judge import RULES
from gradtight.audit.observer.steps import Steps
from gradtight.report import json_file, sarif
from gradtight.report.html import pages


def audited(between=lambda net: None):
    with gt.audit() as report:
        net = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters())
        for x in torch.randn(4, 8, 4):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            between(net)
            optimizer.step()
    return report


def last_line(report):
    return repr(report).splitlines()[-1]


@pytest.mark.parametrize("broken", ["probe", "rule"])
def test_a_failure_of_our_own_leaves_no_verdict_in_any_format(monkeypatch, broken):
    if broken == "probe":
        monkeypatch.setattr(Steps, "step_begin", lambda *_: 1 / 0)
    else:
        monkeypatch.setattr(RULES["leak"], "faults", lambda _: 1 / 0)
    report = audited()
    assert (report.verdict, report.steps) == ("none", 4)
    assert "no verdict" in last_line(report)
    assert "ZeroDivisionError" in last_line(report)
    assert json.loads(json_file.render(report))["withheld"] == report.withheld
    assert not json.loads(sarif.render(report))["runs"][0]["invocations"][0]["executionSuccessful"]
    assert "<h1>No verdict" in pages.audit(report)


def assign(net):
    net.weight.grad = torch.ones(1, 4)


def start_python(_):
    subprocess.run([sys.executable, "-S", "-c", ""], check=True)


@pytest.mark.parametrize(("between", "words"), [(assign, "assigns for optimizer"), (start_python, "child processes")])
def test_a_blind_spot_is_named_and_qualifies_the_verdict(between, words):
    report = audited(between)
    (line,) = report.unchecked
    assert (report.verdict, words in line) == ("clean", True)
    assert "no faults in what was seen" in last_line(report)


def test_an_updater_is_no_blind_spot():
    with gt.audit() as report:
        net = torch.nn.Linear(4, 1)
        updater = gt.Updater(torch.optim.SGD(net.parameters()), accumulate=2)
        for x in torch.randn(8, 8, 4):
            updater.minimize(net(x).square().mean())
    assert last_line(report) == "gradtight: no faults in 4 optimizer steps"
