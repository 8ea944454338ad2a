"""Runs that are long enough for the audit to relax, in which something happens late or seldom."""

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from tests.audit.generalisation.kit import batches, mse, noise, scaler, sgd


def _layers():
    return nn.Linear(4, 4), nn.Linear(4, 4)


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def adversarial_term_joins_the_same_backward(fault):
    G, D = _layers()
    opt_g, opt_d = sgd(G), sgd(D)
    for i, x in enumerate(batches(260)):
        fake = G(x)
        (mse(fake, x) + (mse(D(fake), 1) if i >= 200 else 0)).backward()  # expect: leak
        opt_g.step()
        opt_g.zero_grad()
        if not fault:
            opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(fake.detach()), 0)).backward()
        opt_d.step()  # expect: leak
        opt_d.zero_grad()
    return G, D


def one_bad_batch(fault):
    net = nn.Linear(4, 4)
    optimizer = sgd(net)
    for i, x in enumerate(batches(330)):
        optimizer.zero_grad()
        (net(x) * (i != 301)).square().sum().add(0 if fault else 1e-6).sqrt().backward()  # expect: non-finite
        optimizer.step()  # expect: non-finite
    return net


def scale_grows_between_two_steps(fault):
    (a, b), amp = _layers(), scaler(growth_interval=421)
    opt_a, opt_b = sgd(a), sgd(b)
    for x in batches(440):
        opt_a.zero_grad()
        opt_b.zero_grad()
        amp.scale(mse(b(a(x)), x + noise())).backward()  # expect: loss-scale
        amp.step(opt_a)
        if fault:
            amp.update()  # expect: loss-scale
        amp.step(opt_b)  # expect: loss-scale
        amp.update()
    return a, b


def layer_thaws_outside_the_optimizer(fault):
    body, head = _layers()  # expect: unowned
    optimizer = sgd(head) if fault else sgd(body, head)  # expect: unowned
    for i, x in enumerate(batches(330)):
        body.requires_grad_(i >= 270)  # expect: unowned
        optimizer.zero_grad()
        mse(head(body(x)), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return body, head


def head_is_swapped(fault):
    net = nn.Sequential(*_layers())
    optimizer = sgd(net)
    for i, x in enumerate(batches(330)):
        if i == 270:
            net[1] = nn.Linear(4, 4)  # expect: unowned|unreached
            optimizer = optimizer if fault else sgd(net)
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unowned|unreached
        optimizer.step()  # expect: unowned|unreached
    return net


def constant_term_joins(fault):
    net = nn.Linear(4, 4)
    optimizer = sgd(net)
    for i, x in enumerate(batches(400)):
        y = net(x)
        loss = mse(y, x)
        if i >= 270:
            loss = loss + (y.detach() if fault else y).abs().mean()  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return net


def each_epoch_ends_on_an_uncleared_step(fault):
    net = nn.Linear(4, 4)
    optimizer = sgd(net, lr=0.001)
    for _ in range(3):
        for i, x in enumerate(batches(201)):
            mse(net(x), x).backward()  # expect: stale-grad
            if i % 2:
                optimizer.step()  # expect: stale-grad
                optimizer.zero_grad()
        optimizer.step()  # expect: stale-grad
        if not fault:
            optimizer.zero_grad()
    return net


def optimizer_is_rebuilt(fault):
    net = nn.Linear(4, 4)
    optimizer = sgd(net, lr=0.001)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.99)  # expect: scheduler
    for i, x in enumerate(batches(300)):
        if i == 270:
            optimizer = sgd(net)  # expect: scheduler
            schedule = schedule if fault else lr_scheduler.ExponentialLR(optimizer, 0.99)
        _update(optimizer, mse(net(x), x))
        schedule.step()  # expect: scheduler
    return net


def long_windows():
    net = nn.Linear(4, 4)
    optimizer = sgd(net, lr=1e-4)
    for _ in range(3):
        for x in batches(200):
            mse(net(x), x).backward()
        clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return net


def rare_penalties_and_changing_roles():
    G, D = _layers()
    opt_g, opt_d = sgd(G), sgd(D)
    for i, x in enumerate(batches(330)):
        D.requires_grad_(True)
        _update(opt_d, mse(D(x), 1) + mse(D(G(x) if i >= 250 else G(x).detach()), 0))
        if i % 150 == 149:
            _update(opt_d, D.weight.square().sum())
        D.requires_grad_(i >= 180)
        _update(opt_g, mse(D(G(x)), 1))
    return G, D


def clearing_by_hand_and_a_late_overflow():
    net, amp = nn.Linear(4, 4), scaler()
    optimizer = sgd(net, fused=True)
    for i, x in enumerate(batches(420)):
        amp.scale(mse(net(x), x / (i % 190 != 189))).backward()
        amp.unscale_(optimizer)
        clip_grad_norm_(net.parameters(), 1.0)
        amp.step(optimizer)
        amp.update()
        for p in net.parameters():
            p.grad.data.zero_()
    return net


def expert_is_chosen_only_in_mid_run():
    common, rare = _layers()
    optimizer = sgd(common, rare)
    for i, x in enumerate(batches(400)):
        _update(optimizer, mse(torch.stack([common(x), rare(x)])[1] if i == 211 else (common(x), rare(x))[0], x))
    return common, rare
