"""However a program handles `.grad`, the ledger follows."""

import pytest
import torch
from torch import nn

import gradtight as gt


def set_to_none(parameters):
    for p in parameters:
        p.grad = None


def zero_through_data(parameters):
    for p in parameters:
        if p.grad is not None:
            p.grad.data.zero_()


def zero_after_detach(parameters):
    for p in parameters:
        if p.grad is None:
            continue
        p.grad.detach().zero_()


CLEARINGS = [set_to_none, zero_through_data, zero_after_detach]


def rules_of(window, after_backward=lambda _: None, before_backward=lambda _: None, after_step=lambda _: None, **kind):
    with gt.audit() as report:
        net = nn.Linear(3, 3)
        parameters = [torch.ones(3, requires_grad=True)] if kind.get("plain") else list(net.parameters())
        optimizer = torch.optim.SGD(parameters)
        for batch in range(6 * window):
            before_backward(parameters)
            x = torch.randn(4, 3)
            (x * parameters[0] if kind.get("plain") else net(x)).square().mean().backward()
            after_backward(parameters)
            if batch % window == window - 1:
                optimizer.step()
                after_step(parameters)
    assert not report.withheld
    return [finding.rule for finding in report.problems]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("clear", CLEARINGS)
def test_clearing_by_hand_is_a_clearing_and_not_a_use(clear, plain):
    assert rules_of(2, after_step=clear, plain=plain) == []
    assert rules_of(2, before_backward=clear, plain=plain) == ["lost-grad"]


def test_clearing_through_an_alias_that_the_program_has_kept():
    kept = []

    def clear(parameters):
        kept[:] = kept or [p.grad.data for p in parameters]
        for gradient in kept:
            gradient.zero_()

    assert rules_of(1, after_step=clear) == []


def test_a_rescaled_gradient_is_still_the_backward_s_but_a_rewritten_one_is_not():
    def halve(parameters):
        for p in parameters:
            p.grad = p.grad / 2

    def rewrite(parameters):
        for p in parameters:
            p.grad.data.copy_(torch.randn_like(p))

    assert rules_of(1, after_backward=halve) == ["stale-grad"]
    assert rules_of(1, after_backward=halve, after_step=set_to_none) == []
    assert rules_of(1, after_backward=rewrite) == []


def test_a_gradient_of_zero_has_not_been_cleared():
    with gt.audit() as report:
        net = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            (0 * net(torch.randn(4, 3)).sum()).backward()
            optimizer.step()
    assert [finding.rule for finding in report.findings] == ["zero-gradient"]


def test_clamping_by_hand_is_a_clip_and_hides_nothing():
    def clamp(parameters):
        for p in parameters:
            p.grad.data.clamp_(-1e-3, 1e-3)

    assert rules_of(1, after_backward=clamp, after_step=set_to_none) == []
    assert rules_of(1, after_backward=clamp) == ["stale-grad"]
    assert rules_of(1, after_step=clamp, before_backward=set_to_none) == ["clip"]
