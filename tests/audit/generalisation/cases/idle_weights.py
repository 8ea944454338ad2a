"""Weights that do not train as they were meant to, behind code that handles their gradients or copies them."""

import copy

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from tests.audit.generalisation.kit import adam, batches, gan, mlp, mse, noise, sgd


def _norm(*networks):
    return get_total_norm([p.grad for network in networks for p in network.parameters()])


def _pretrained():
    network = mlp()
    network.load_state_dict(mlp().state_dict())
    return network


def gradients_are_cleaned_and_one_player_never_steps(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        opt_d.zero_grad()
        (D(G(noise()).detach()) - D(x)).mean().backward()  # expect: never-stepped
        for p in D.parameters():
            p.grad = p.grad.nan_to_num().clamp(-0.01, 0.01)
        if not fault:
            opt_d.step()
        opt_g.zero_grad()
        (-D(G(noise()))).mean().backward(inputs=list(G.parameters()))
        for p in G.parameters():
            p.grad = p.grad.nan_to_num().clamp(-0.01, 0.01)
        opt_g.step()
    return G, D


def norm_is_logged_and_the_window_never_ends(fault):
    net, log = mlp(), []
    optimizer = adam(net)
    for step, x in enumerate(batches()):
        mse(net(x), x).backward()  # expect: never-stepped
        log.append(_norm(net).item())
        if step % 2 == (2 if fault else 1):
            optimizer.step()
            optimizer.zero_grad()
    return net


def master_weights_are_not_copied_back(fault):
    net = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in net.parameters()]
    optimizer = torch.optim.Adam(masters, lr=0.01)
    for x in batches():
        net.zero_grad()
        mse(net(x.bfloat16()), x).backward()
        for master, p in zip(masters, net.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()  # expect: unowned
        if not fault:
            for master, p in zip(masters, net.parameters(), strict=True):
                p.data.copy_(master.data)
    return net


def copies_are_read_through_functional_call():
    net = mlp()
    weights = {name: p.detach().clone() for name, p in net.named_parameters()}
    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    for x in batches():
        for name, gradient in grad(lambda w, x: mse(functional_call(net, w, x), x))(weights, x).items():
            weights[name].grad = gradient
        optimizer.step()
    return list(weights.values())


def student_with_assigned_gradient_began_as_its_teacher():
    teacher = mlp()
    student = copy.deepcopy(teacher)
    optimizer = sgd(student)
    for x in batches():
        gradients = torch.autograd.grad(mse(student(x), teacher(x) + x), list(student.parameters()))
        for p, gradient in zip(student.parameters(), gradients, strict=True):
            p.grad = gradient
        optimizer.step()
    return student


def given_norm_covers_both_players(fault):
    G, D = gan()
    opt_g, opt_d = sgd(G), sgd(D)
    for x in batches():
        opt_d.zero_grad()
        (D(G(noise()).detach()) - D(x)).mean().backward()
        opt_d.step()
        opt_g.zero_grad()
        (-D(G(noise()))).mean().backward()
        clip_grads_with_norm_(G.parameters(), 0.01, _norm(G, D) if fault else _norm(G))  # expect: clip
        opt_g.step()
    return G, D


def one_given_norm_serves_two_optimizers():
    body, head = gan()
    optimizers = sgd(body), sgd(head)
    for x in batches():
        mse(head(body(x)), 1).backward()
        norm = _norm(body, head)
        for network, optimizer in zip((body, head), optimizers, strict=True):
            clip_grads_with_norm_(network.parameters(), 0.01, norm)
            optimizer.step()
            optimizer.zero_grad()
    return body, head


def gradient_is_clipped_by_a_given_norm_and_cleared(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: lost-grad
        clip_grads_with_norm_(net.parameters(), 1.0, _norm(net))
        if fault:
            optimizer.zero_grad()
        mse(net(-x), x).backward()
        clip_grads_with_norm_(net.parameters(), 100.0, _norm(net))
        optimizer.step()
    return net


def relativistic_players_step_on_both_losses(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        gap, ones = D(x) - D(G(noise())), torch.ones(8, 1)
        opt_g.zero_grad()
        opt_d.zero_grad()
        inputs = None if fault else list(D.parameters())
        F.binary_cross_entropy_with_logits(gap, ones).backward(retain_graph=True, inputs=inputs)  # expect: leak
        F.binary_cross_entropy_with_logits(-gap, ones).backward(inputs=None if fault else list(G.parameters()))
        opt_d.step()
        opt_g.step()
    return G, D


def augmenter_and_classifier_share_two_losses():
    augmenter, classifier = mlp(), mlp()
    optimizers = adam(augmenter), adam(classifier)
    for x in batches():
        logits = classifier(torch.cat([x, augmenter(x)]))
        F.cross_entropy(logits, x.argmax(1).repeat(2)).backward(retain_graph=True)
        mse(logits[8:], logits[:8]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return augmenter, classifier


def backbone_thaws_and_is_still_detached(fault):
    backbone, head = _pretrained().requires_grad_(False), mlp()
    optimizer = adam(backbone, head)
    for step, x in enumerate(batches(16)):
        backbone.requires_grad_(step >= 4)
        optimizer.zero_grad()
        mse(head(backbone(x).detach() if fault else backbone(x)), x).backward()  # expect: unreached
        optimizer.step()
    return backbone, head


def fixed_backbone_has_a_group_with_no_rate():
    backbone, head = _pretrained(), mlp()
    optimizer = torch.optim.SGD([{"params": backbone.parameters(), "lr": 0}, {"params": head.parameters()}], lr=0.1)
    for x in batches():
        optimizer.zero_grad()
        mse(head(backbone(x).detach()), x).backward()
        optimizer.step()
    return head


def frozen_backbones_optimizer_steps_along():
    backbone, head = mlp(), mlp()
    optimizers = adam(head), adam(backbone)
    backbone.requires_grad_(False)
    for x in batches():
        mse(head(backbone(x)), x).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return head
