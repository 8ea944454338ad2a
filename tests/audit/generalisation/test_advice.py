"""A finding's words name the program's own mistake, and its fix would work."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradtight as gt
from tests.audit.generalisation.kit import adam, batches, gan, mlp, mse, scaler


def copied_step():
    (a, b), x = gan(), batches()[0]
    opt_a, opt_b = adam(a), adam(b)
    for _ in range(8):
        opt_a.zero_grad()
        a(x).mean().backward()
        opt_a.step()
        opt_b.zero_grad()
        b(x).mean().backward()
        opt_a.step()


def forgotten_under_a_scaler():
    (a, b), amp = gan(), scaler()
    optimizers = {"a": adam(a), "b": adam(b)}
    for x in batches():
        for each in optimizers.values():
            each.zero_grad()
        amp.scale(b(a(x)).mean()).backward()
        amp.step(optimizers["a"])
        amp.update()


def one_reset_for_both():
    a, b = gan()
    opt_a, opt_b = adam(a), adam(b)
    for x in batches():
        b(a(x)).mean().backward()
        for each in (opt_a, opt_b):
            each.zero_grad()
        b(x).mean().backward()
        opt_a.step()
        opt_b.step()
        opt_b.zero_grad()


def actor_on_the_critics_encoder():
    encoder, actor, critic = mlp(), mlp(), mlp(4, 1)
    opt_critic, opt_actor = adam(encoder, critic), adam(actor)
    for x in batches():
        h = encoder(x)
        opt_critic.zero_grad()
        mse(critic(h), 1).backward(retain_graph=True)
        opt_actor.zero_grad()
        critic(h + actor(h)).mean().backward()
        opt_critic.step()
        opt_actor.step()


def one_network(loss=lambda net, x: mse(net(x), x), after_backward=lambda *_: None, scaled=False):
    def train():
        net, amp = mlp(), scaler(enabled=scaled)
        target, opt = copy.deepcopy(net), adam(net)
        for x in batches():
            opt.zero_grad()
            amp.scale(loss(net, x)).backward()
            after_backward(net, target)
            amp.step(opt)
            amp.update()

    return train


def sampled(net, x):
    return net[2](torch.distributions.Normal(net[0](x), 0.1).sample()).mean()


def masked_whole(net, x):
    return (net(x).masked_fill(x < 99, -torch.inf).softmax(1) * net(x)).sum()


def divide(net, _):
    for parameter in net.parameters():
        parameter.grad.div_(1024)


@pytest.mark.parametrize(
    ("train", "rule", "fix"),
    [
        (copied_step, "never-stepped", "call opt_b.step() in place of line"),
        (forgotten_under_a_scaler, "never-stepped", "call scaler.step(optimizers['b'])"),
        (one_reset_for_both, "lost-grad", "clear only opt_b"),
        (actor_on_the_critics_encoder, "leak", "to the parameters of opt_actor with inputs="),
        (one_network(sampled), "unreached", "call rsample()"),
        (one_network(masked_whole), "non-finite", "unmasked in each row of softmax"),
        (one_network(after_backward=lambda _, target: clip_grad_norm_(target.parameters(), 1)), "clip", "clip net.*"),
        (one_network(after_backward=divide, scaled=True), "loss-scale", "in place of dividing by hand"),
    ],
)
def test_one_finding_with_the_fix_for_this_mistake(train, rule, fix):
    torch.manual_seed(0)
    with gt.audit() as report:
        train()
    (finding,) = report.problems
    assert finding.rule == rule
    assert fix in finding.fix
