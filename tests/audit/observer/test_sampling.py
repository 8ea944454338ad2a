"""Long runs: the audit skips what repeats, and still finds what starts late."""

import pytest
import torch
from torch import nn

import gradtight as gt
from gradtight.audit.auditor import Auditor

ITERATIONS, START = 200, 150


def gan(fault=None):
    torch.manual_seed(0)
    gen, disc = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    opt_g, opt_d = torch.optim.SGD(gen.parameters()), torch.optim.SGD(disc.parameters())
    for iteration in range(ITERATIONS):
        now = fault if iteration >= START else None
        fake = gen(torch.randn(4, 2))
        if now != "leak":
            opt_d.zero_grad()
        (disc(torch.randn(4, 2)).tanh().mean() - disc(fake.detach()).tanh().mean()).backward()
        opt_d.step()
        opt_d.zero_grad()
        if now != "stale-grad":
            opt_g.zero_grad()
        judged = fake.detach() if now in ("dead-term", "unreached") else fake
        sized = judged if now == "unreached" else fake
        size = (sized.square().sum() * (now != "non-finite")).sqrt()
        (disc(judged).tanh().mean() + size).backward()
        opt_g.step()


@pytest.mark.parametrize("rule", ["leak", "stale-grad", "dead-term", "unreached", "non-finite"])
def test_a_fault_that_starts_while_steps_are_skipped(rule):
    with gt.audit() as report:
        gan(rule)
    assert [finding.rule for finding in report.problems] == [rule], report
    if rule == "non-finite":
        assert f"first at its step {START + 1}" in report.problems[0].message
        assert "the derivative of sqrt" in report.problems[0].locations[0].note


def test_most_of_a_steady_run_is_skipped_and_every_step_is_counted():
    auditor = Auditor()
    try:
        gan()
    finally:
        auditor.observer.close()
    report = auditor.report(None, complete=True)
    assert report.verdict == "clean"
    assert [seen.steps for seen in report.optimizers] == [ITERATIONS] * 2
    assert auditor.observer.sampling.traced_backwards < 60
    assert auditor.ledger.history.steps < ITERATIONS
