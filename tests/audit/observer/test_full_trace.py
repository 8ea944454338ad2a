"""What only a traced forward shows."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtight as gt


def problems(loss_of):
    with gt.audit() as report:
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1))
        net.load_state_dict(net.state_dict())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(6):
            optimizer.zero_grad()
            loss_of(net, torch.randn(4, 2, 3)).backward()
            optimizer.step()
    assert not report.unchecked
    return report.problems


@pytest.mark.parametrize(
    ("penalty", "how"),
    [
        (lambda y: 0.3 * y.abs().mean().item(), "Python number"),
        (lambda y: torch.tensor([y.abs().mean().item()]).sum(), "Python number"),
        (lambda y: torch.from_numpy(y.detach().numpy() ** 4).mean(), "detaches"),
        (lambda y: (y > 0).float().mean(), "gt passes no gradient"),
        (lambda y: y.data.abs().mean(), ".data"),
    ],
)
def test_ways_for_a_term_to_lose_its_graph(penalty, how):
    def loss_of(net, x):
        y = net(x)
        return y.square().mean() + penalty(y)

    (finding,) = problems(loss_of)
    assert finding.rule == "dead-term"
    assert how in finding.locations[0].note


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: (y - x).square().mean() + torch.ones_like(y).mean() + 0.731,
        lambda y, x: (y + (y.round() - y).detach()).mean(),
        lambda y, x: (s := y.square().mean()) - s.detach() + (y > 0).float().mean(),
        lambda y, x: ((p := y.detach().softmax(1)) * p.log()).sum() - (p * (2 * y).log_softmax(1)).sum(),
        lambda y, x: y.square().mean() - torch.distributions.Normal(y, 0.3).entropy().mean(),
    ],
    ids=["shape only", "straight-through", "surrogate", "entropy of a target", "fixed spread"],
)
def test_constants_that_are_meant(loss):
    assert problems(lambda net, x: loss(net(x), x)) == []


@pytest.mark.filterwarnings("ignore")
def test_a_reentrant_checkpoint_on_plain_data_trains_nothing():
    (finding,) = problems(lambda net, x: net[1](checkpoint(net[0], x, use_reentrant=True)).square().mean())
    assert (finding.rule, finding.parameters) == ("unreached", ["net.0.bias", "net.0.weight"])
    assert "use_reentrant=False" in finding.fix


def test_a_loss_on_a_derivative_needs_no_last_bias():
    def loss_of(net, x):
        (slope,) = torch.autograd.grad(net[1](net[0](x.requires_grad_()).tanh()).sum(), x, create_graph=True)
        return slope.square().mean()

    assert problems(loss_of) == []


@pytest.mark.parametrize(
    ("edit", "rules"),
    [
        (lambda weight: weight.data.mul_(0.9), ["stale-graph"]),
        (lambda weight: setattr(weight, "data", weight.data * 0.9), ["stale-graph"]),
        (lambda weight: weight.data.clamp_(-100, 100), []),
        (lambda weight: weight.data.mul_(2).div_(2), []),
    ],
    ids=["in place", "replaced", "unchanged", "put back"],
)
def test_an_edit_between_the_forward_and_the_backward(edit, rules):
    def loss_of(net, x):
        loss = net(x).square().mean()
        edit(net[1].weight)
        return loss

    assert [finding.rule for finding in problems(loss_of)] == rules


@pytest.mark.parametrize(("divided", "rules"), [(False, ["loss-scale"]), (True, [])])
def test_a_penalty_on_a_scaled_gradient(divided, rules):
    with gt.audit() as report:
        net, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-2 if divided else 1e-9)
        for _ in range(6):
            x = torch.randn(4, 2, requires_grad=True)
            task = net(x).square().mean()
            (slope,) = torch.autograd.grad(scaler.scale(task), x, create_graph=True)
            slope = slope * (1 / scaler.get_scale()) if divided else slope
            optimizer.zero_grad()
            scaler.scale(task + 10 * slope.square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [finding.rule for finding in report.problems] == rules
