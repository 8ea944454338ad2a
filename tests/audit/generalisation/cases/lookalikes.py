"""Correct programs that look like faults."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, prune
from torch.optim import lr_scheduler, swa_utils

from tests.audit.generalisation.kit import adam, batches, gan, labels, mlp, mse, noise, scaler, sgd


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, slope):
        return -slope


def gradient_reversal_with_separate_backwards():
    encoder, head, domain = mlp(), mlp(), mlp(4, 1)
    optimizers = [adam(encoder), adam(head), adam(domain)]
    for x in batches():
        F.cross_entropy(head(encoder(x)), labels(x)).backward()
        (mse(domain(_Reverse.apply(encoder(x))), 1) + mse(domain(_Reverse.apply(encoder(x + 1))), 0)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return encoder, head, domain


def classifier_discrepancy_in_three_steps():
    trunk, a, b = mlp(), mlp(), mlp()
    opt_trunk, opt_heads = sgd(trunk), sgd(a, b)
    for x in batches():
        for sign, stepping in ((0, [opt_trunk, opt_heads]), (-1, [opt_heads]), (1, [opt_trunk]), (1, [opt_trunk])):
            h, other = trunk(x), trunk(x + 1)
            (mse(a(h), x) + mse(b(h), x) + sign * mse(a(other), b(other))).backward()
            for optimizer in stepping:
                optimizer.step()
            opt_trunk.zero_grad()
            opt_heads.zero_grad()
    return trunk, a, b


def infogan_with_overlapping_optimizers():
    G, trunk, score, code = mlp(), mlp(), mlp(4, 1), mlp()
    opt_g, opt_d, opt_info = adam(G), adam(trunk, score, code), adam(G, trunk, score, code)
    for x in batches():
        z = noise()
        _update(opt_g, mse(score(trunk(G(z))), 1))
        _update(opt_d, mse(score(trunk(x)), 1) + mse(score(trunk(G(z).detach())), 0))
        _update(opt_info, mse(code(trunk(G(z))), z))
    return G, trunk, score, code


def generator_gradient_is_flipped_by_hand():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        opt_g.zero_grad()
        opt_d.zero_grad()
        (-D(x).mean()).backward()
        D(G(noise())).mean().backward()
        for p in G.parameters():
            p.grad.neg_()
        opt_d.step()
        opt_g.step()
    return G, D


def center_loss_with_rescaled_gradient():
    net, centers = mlp(), nn.Embedding(4, 4)
    opt, opt_centers = adam(net), sgd(centers)
    for x in batches():
        opt.zero_grad()
        opt_centers.zero_grad()
        z = net(x)
        (F.cross_entropy(z, labels(x)) + 0.01 * mse(z, centers(labels(x)))).backward()
        opt.step()
        centers.weight.grad.data *= 100
        opt_centers.step()
    return net, centers


def sharpness_aware_minimisation():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        mse(net(x), x).backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in net.parameters()]).norm()
            nudges = [0.05 * p.grad / norm for p in net.parameters()]
            torch._foreach_add_(list(net.parameters()), nudges)
        optimizer.zero_grad()
        mse(net(x), x).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(net.parameters()), nudges)
        optimizer.step()
        optimizer.zero_grad()
    return net


def master_weights_with_a_static_scale():
    net = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in net.parameters()]
    optimizer = torch.optim.Adam(masters)
    for x in batches():
        net.zero_grad()
        (128 * mse(net(x.bfloat16()), x)).backward()
        for master, p in zip(masters, net.parameters(), strict=True):
            master.grad = p.grad.float() / 128
        clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for master, p in zip(masters, net.parameters(), strict=True):
            p.data.copy_(master)
    return net


def reptile():
    net = mlp()
    outer = adam(net)
    for x in batches(8):
        clone = copy.deepcopy(net)
        inner = sgd(clone)
        for _ in range(3):
            _update(inner, mse(clone(x), x))
        for p, q in zip(net.parameters(), clone.parameters(), strict=True):
            p.grad = p.data - q.data
        outer.step()
    return net


def first_order_maml_on_copies():
    net = mlp()
    outer = adam(net)
    for x in batches(8):
        outer.zero_grad()
        for shift in range(2):
            clone = copy.deepcopy(net)
            inner = sgd(clone)
            _update(inner, mse(clone(x), x + shift))
            inner.zero_grad()
            mse(clone(-x), shift - x).backward()
            for p, q in zip(net.parameters(), clone.parameters(), strict=True):
                p.grad = q.grad.clone() if p.grad is None else p.grad + q.grad
        outer.step()
    return net


def second_order_maml():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        weights = dict(net.named_parameters())
        slopes = torch.autograd.grad(mse(net(x), x), list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
        _update(optimizer, mse(torch.func.functional_call(net, fast, -x), -x))
    return net


def worker_hands_its_gradient_to_a_shared_network():
    shared, local = mlp(), mlp()
    optimizer = adam(shared)
    for x in batches():
        local.load_state_dict(shared.state_dict())
        local.zero_grad()
        mse(local(x), x).backward()
        clip_grad_norm_(local.parameters(), 0.5)
        for p, q in zip(shared.parameters(), local.parameters(), strict=True):
            p._grad = q.grad
        optimizer.step()
    return shared


def fisher_information_between_tasks():
    net = mlp()
    optimizer, anchors = sgd(net), []
    for task in range(2):
        for x in batches(6):
            penalty = sum((fisher * (p - old).square()).sum() for p, old, fisher in anchors)
            _update(optimizer, mse(net(x), x + task) + penalty)
        fishers = [torch.zeros_like(p) for p in net.parameters()]
        for x in batches(6):
            net.zero_grad()
            mse(net(x), x + task).backward()
            for fisher, p in zip(fishers, net.parameters(), strict=True):
                fisher += p.grad.data**2
        anchors = [(p, p.detach().clone(), f) for p, f in zip(net.parameters(), fishers, strict=True)]
    return net


def projected_gradient_attack():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            F.cross_entropy(net(x + delta), labels(x)).backward()
            delta.data = (delta + 0.05 * delta.grad.sign()).clamp(-0.1, 0.1)
            delta.grad.zero_()
        _update(optimizer, F.cross_entropy(net(x + delta.detach()), labels(x)))
    return net


def attack_with_an_optimizer_of_its_own():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        delta = torch.zeros_like(x, requires_grad=True)
        attacker = torch.optim.Adam([delta], lr=0.01)
        for _ in range(3):
            _update(attacker, -F.cross_entropy(net(x + delta), labels(x)))
        _update(optimizer, F.cross_entropy(net(x + delta), labels(x)))
    return net


def free_adversarial_steps_accumulate():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        delta = torch.zeros_like(x)
        for _ in range(3):
            mse(net(x + delta.requires_grad_()), x).backward()
            delta = (delta + 0.05 * delta.grad.sign()).detach()
        optimizer.step()
        optimizer.zero_grad()
    return net


def saliency_maps_after_each_epoch():
    net = mlp()
    optimizer, maps = adam(net), []
    for _ in range(4):
        for x in batches(3):
            _update(optimizer, mse(net(x), x))
        hook = net[0].register_full_backward_hook(lambda module, inputs, outputs: maps.append(outputs[0]))
        net.zero_grad()
        net(noise())[:, 0].sum().backward()
        hook.remove()
    return net


def mean_teacher_that_requires_grad():
    student = mlp()
    teacher, optimizer = copy.deepcopy(student), adam(student)
    for x in batches():
        loss = mse(student(x), x) + mse(student(x + noise()), teacher(x))
        _update(optimizer, loss)
        for t, s in zip(teacher.parameters(), student.parameters(), strict=True):
            t.data.lerp_(s.data, 0.1)
    return student, teacher


def q_learning_with_an_undetached_target_network():
    online = mlp()
    target, optimizer = copy.deepcopy(online), adam(online)
    for i, x in enumerate(batches()):
        goal = x[:, 0] + 0.9 * target(noise()).max(1).values
        _update(optimizer, F.smooth_l1_loss(online(x)[:, 0], goal))
        if i % 4 == 3:
            target.load_state_dict(online.state_dict())
    return online


def actor_loss_adds_a_constant_baseline():
    actor, critic = mlp(), mlp(4, 1)
    opt_actor, opt_critic = adam(actor), adam(critic)
    for x in batches():
        _update(opt_critic, mse(critic(x), x[:, :1]))
        log_p = actor(x).log_softmax(1)
        with torch.no_grad():
            q = critic(x) + x
        _update(opt_actor, (log_p.exp() * (0.2 * log_p - q)).sum(1).mean())
    return actor, critic


def ppo_stops_early_on_divergence():
    actor = mlp()
    optimizer = adam(actor, lr=0.05)
    for x in batches(6):
        old = actor(x).log_softmax(1).detach()
        for _ in range(5):
            optimizer.zero_grad()
            new = actor(x).log_softmax(1)
            (-((new - old).exp() * x).mean()).backward()
            if (old.exp() * (old - new)).sum(1).mean().item() > 0.01:
                break
            optimizer.step()
    return actor


def bad_batches_are_dropped_by_hand():
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches(16)):
        optimizer.zero_grad()
        mse(net(x), x / (i % 4)).backward()
        if clip_grad_norm_(net.parameters(), 1.0).isfinite():
            optimizer.step()
    return net


def bad_gradients_are_repaired():
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches()):
        optimizer.zero_grad()
        mse(net(x), x / (i % 4)).backward()
        for p in net.parameters():
            torch.nan_to_num(p.grad, nan=0, posinf=1, neginf=-1, out=p.grad)
        optimizer.step()
    return net


def norm_is_only_measured():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        _update(opt_g, mse(D(G(x)), 1))
        clip_grad_norm_([*G.parameters(), *D.parameters()], float("inf"))
    return G, D


def one_clip_for_two_optimizers_of_one_loss():
    table, net, amp = nn.Embedding(4, 4), mlp(), scaler()
    optimizers = [sgd(table), adam(net)]
    for x in batches():
        amp.scale(mse(net(table(labels(x))), x)).backward()
        for optimizer in optimizers:
            amp.unscale_(optimizer)
        clip_grad_norm_([*table.parameters(), *net.parameters()], 0.1)
        for optimizer in optimizers:
            amp.step(optimizer)
            optimizer.zero_grad()
        amp.update()
    return table, net


def threshold_is_scaled_instead():
    net, amp = mlp(), scaler()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        amp.scale(mse(net(x), x)).backward()
        clip_grad_norm_(net.parameters(), 0.1 * amp.get_scale())
        amp.step(optimizer)
        amp.update()
    return net


def each_sample_is_clipped_for_privacy():
    net = mlp()
    optimizer = sgd(net)
    for x in batches(6):
        totals = [torch.zeros_like(p) for p in net.parameters()]
        for row in x[:4]:
            optimizer.zero_grad()
            mse(net(row), row).backward()
            clip_grad_norm_(net.parameters(), 0.1)
            for total, p in zip(totals, net.parameters(), strict=True):
                total += p.grad
        for total, p in zip(totals, net.parameters(), strict=True):
            p.grad = total + 0.01 * torch.randn_like(p)
        optimizer.step()
    return net


def pruned_halfway():
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches(16)):
        if i == 5:
            prune.l1_unstructured(net[0], "weight", 0.5)
        if i == 11:
            prune.remove(net[0], "weight")
        _update(optimizer, mse(net(x), x))
    return net


def binary_weights_are_swapped_in_and_out():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        real = [p.data.clone() for p in net.parameters()]
        for p in net.parameters():
            p.data.sign_()
        optimizer.zero_grad()
        mse(net(x), x).backward()
        for p, saved in zip(net.parameters(), real, strict=True):
            p.data.copy_(saved)
        optimizer.step()
    return net


def linear_probe_on_an_unfrozen_backbone():
    net = nn.Sequential(mlp(), nn.Linear(4, 4))
    net[0].load_state_dict(mlp().state_dict())
    optimizer = sgd(net[1])
    for x in batches():
        _update(optimizer, F.cross_entropy(net(x), labels(x)))
    return net


def online_probe_on_detached_features():
    encoder, probe = mlp(), mlp()
    optimizer = adam(encoder, probe)
    for x in batches():
        z = encoder(x)
        _update(optimizer, mse(z, x) + F.cross_entropy(probe(z.detach()), labels(x)))
    return encoder, probe


def terms_weighted_by_their_own_size():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        a, b = mse(net(x), x), net(x).abs().mean()
        _update(optimizer, a / a.detach() + b / b.item())
    return net


def flooding_and_a_warmed_up_weight():
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches()):
        y = net(x)
        _update(optimizer, (mse(y, x) - 0.5).abs() + 0.5 + max(0, i - 8) * y.square().mean())
    return net


def surrogate_loss_shows_the_true_value():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        y = net(x)
        surrogate, error = F.cross_entropy(y, labels(x)), (y.argmax(1) != labels(x)).float().mean()
        _update(optimizer, surrogate - surrogate.detach() + error)
    return net


def cached_representations_in_two_passes():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        with torch.no_grad():
            z = net(x)
        F.cross_entropy(z.requires_grad_() @ z.T, torch.arange(8)).backward()
        for part, slope in zip(x.chunk(2), z.grad.chunk(2), strict=True):
            net(part).backward(slope)
        optimizer.step()
        optimizer.zero_grad()
    return net


def progressive_growing_leaves_blocks_idle():
    blocks = nn.ModuleList(mlp() for _ in range(4))
    optimizer = adam(blocks)
    for i, x in enumerate(batches(16)):
        h = x
        for block in blocks[: 1 + i // 8]:
            h = block(h)
        _update(optimizer, mse(h, x))
    return blocks


def random_task_with_zeros_left_in_grad():
    trunk, heads = mlp(), [mlp(), mlp(), mlp()]
    opt_trunk, opts = adam(trunk), [adam(head) for head in heads]
    for x in batches(20):
        task = random.randrange(3)
        mse(heads[task](trunk(x)), x * task).backward()
        for optimizer in (opt_trunk, *opts):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return trunk, *heads


def pretraining_then_the_adversarial_game():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    decay_g, decay_d = lr_scheduler.StepLR(opt_g, 2), lr_scheduler.StepLR(opt_d, 2)
    for x in batches():
        _update(opt_g, mse(G(x), x))
    for x in batches(6):
        _update(opt_d, mse(D(x), 1) + mse(D(G(x)), 0))
        _update(opt_g, mse(D(G(x)), 1))
    decay_g.step()
    decay_d.step()
    return G, D


def discriminator_rests_while_it_is_winning():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D, lr=0.05)
    for x in batches(24):
        opt_d.zero_grad()
        loss = mse(D(x + 2), 1) + mse(D(G(x).detach()), 0)
        loss.backward()
        if loss.item() > 0.2:
            opt_d.step()
        _update(opt_g, mse(D(G(x)), 1))
    return G, D


def leftover_of_each_epoch_is_dropped():
    net = mlp()
    optimizer = adam(net)
    for _ in range(4):
        optimizer.zero_grad()
        for i, x in enumerate(batches(9)):
            mse(net(x), x).backward()
            if i % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    return net


def chained_schedulers_then_weight_averaging():
    net = mlp()
    optimizer, average = sgd(net), swa_utils.AveragedModel(net)
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    schedule, late = lr_scheduler.SequentialLR(optimizer, parts, [3]), swa_utils.SWALR(optimizer, 0.01)
    for i, x in enumerate(batches(16)):
        _update(optimizer, mse(net(x), x))
        if i < 12:
            schedule.step()
        else:
            average.update_parameters(net)
            late.step()
    return net, average


def federated_rounds_with_fresh_optimizers():
    server = mlp()
    for _ in range(3):
        clients = [copy.deepcopy(server) for _ in range(3)]
        for client in clients:
            optimizer = sgd(client)
            for x in batches(2):
                pull = sum(mse(p, q) for p, q in zip(client.parameters(), server.parameters(), strict=True))
                _update(optimizer, mse(client(x), x) + 0.1 * pull)
        for p, *copies in zip(server.parameters(), *(c.parameters() for c in clients), strict=True):
            p.data = torch.stack(copies).mean(0).data
    return server


def latent_is_optimized_through_a_trained_generator():
    G = mlp()
    optimizer = adam(G)
    for x in batches(6):
        _update(optimizer, mse(G(x), x))
    z, goal = noise().requires_grad_(), noise()
    search = torch.optim.Adam([z], lr=0.1)
    for _ in range(20):
        _update(search, mse(G(z), goal))
    return G, z


def extragradient_steps_twice():
    G, D = gan()
    optimizers, everything = [sgd(G), sgd(D, maximize=True)], [*G.parameters(), *D.parameters()]
    for x in batches():
        start = [p.detach().clone() for p in everything]
        for final in (False, True):
            (D(x).mean() - D(G(x)).mean()).backward()
            if final:
                for p, saved in zip(everything, start, strict=True):
                    p.data.copy_(saved)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return G, D


def compression_with_an_auxiliary_optimizer():
    codec, quantiles = mlp(), nn.Parameter(torch.randn(4))
    opt, opt_aux = adam(codec), torch.optim.Adam([quantiles])
    for x in batches():
        opt.zero_grad()
        opt_aux.zero_grad()
        mse(codec(x - quantiles.detach()), x).backward()
        clip_grad_norm_([*codec.parameters(), quantiles], 1.0)
        opt.step()
        F.linear(quantiles, codec[0].weight.detach()).abs().sum().backward()
        opt_aux.step()
    return codec, quantiles


def critic_scores_a_live_sample_and_a_detached_blend():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for i, x in enumerate(batches()):
        fake = G(noise())
        between = torch.lerp(x, fake.data, 0.5).requires_grad_()
        (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
        _update(opt_d, D(fake).mean() - D(x).mean() + (slope.norm(dim=1) - 1).square().mean())
        if i % 3 == 0:
            _update(opt_g, -D(G(noise())).mean())
    return G, D


def one_backward_trains_a_head_on_live_and_replayed_features():
    encoder, head = mlp(), mlp()
    optimizers = adam(encoder), adam(head)
    for x in batches():
        z = encoder(x)
        (mse(head(z), x) + mse(head(z.detach() + 0.1 * noise()), x)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return encoder, head


def two_tasks_share_their_last_layers():
    text, image, decoder = mlp(), mlp(), mlp()
    opt_text, opt_image = adam(text, decoder), adam(image, decoder)
    for x in batches():
        _update(opt_text, mse(decoder(text(x)), x))
        _update(opt_image, mse(decoder(image(x)), x))
    return text, image, decoder


def head_takes_extra_steps_on_detached_features():
    body, head = mlp(), mlp()
    opt_all, opt_head = adam(body, head), adam(head)
    for x in batches():
        _update(opt_all, F.cross_entropy(head(body(x)), labels(x)))
        _update(opt_head, F.cross_entropy(head(body(-x).detach()), labels(-x)))
    return body, head


def co_training_adds_a_shared_agreement_loss():
    a, b = mlp(), mlp()
    optimizers = adam(a), adam(b)
    for x in batches():
        mse(a(x), x).backward()
        mse(b(x), x).backward()
        mse(a(-x), b(-x)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return a, b


def learned_loss_weight_has_a_prior_of_its_own():
    net, log_variance = mlp(), torch.zeros((), requires_grad=True)
    optimizers = adam(net), torch.optim.Adam([log_variance])
    for x in batches():
        (mse(net(x), x) * (-log_variance).exp()).backward()
        (0.5 * log_variance).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return net, log_variance


def warm_up_and_decay_are_chained_by_hand():
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    schedules = lr_scheduler.LambdaLR(opt_g, lambda step: min(1, (step + 1) / 4)), lr_scheduler.StepLR(opt_g, 6)
    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        _update(opt_g, mse(D(G(x)), 1))
        for schedule in schedules:
            schedule.step()
    return G, D


def targets_are_assigned_in_numpy():
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        logits = net(x)
        assigned = torch.from_numpy(logits.detach().numpy().argmax(1))
        _update(optimizer, F.cross_entropy(logits, assigned) + mse(logits, x))
    return net
