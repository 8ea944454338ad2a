"""Faults of the same kinds, as they turn up in longer programs."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from tests.audit.generalisation.kit import adam, batches, gan, half, labels, mlp, mse, noise, scaler, sgd


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def both_losses_in_one_backward(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        fake = G(x)
        loss_d = mse(D(x), 1) + mse(D(fake.detach()), 0)
        D.requires_grad_(fault)
        loss_g = mse(D(fake), 1)  # expect: leak
        D.requires_grad_(True)
        opt_g.zero_grad()
        opt_d.zero_grad()
        (loss_g + loss_d).backward()  # expect: leak
        opt_g.step()
        opt_d.step()  # expect: leak
    return G, D


def one_optimizer_holds_both_players(fault):
    G, D = gan()
    opt_g = adam(G, D) if fault else adam(G)  # expect: leak
    opt_d = adam(D)
    for x in batches():
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(G(x).detach()), 0)).backward()
        opt_d.step()
        opt_g.zero_grad()
        mse(D(G(x)), 1).backward()  # expect: leak
        opt_g.step()  # expect: leak
    return G, D


def penalty_interpolates_a_live_sample(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        fake = G(noise())
        between = torch.lerp(x, fake if fault else fake.detach(), 0.5).requires_grad_()  # expect: leak
        (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
        opt_d.zero_grad()
        (D(fake.detach()).mean() - D(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()  # expect: leak
        opt_d.step()
        (-D(G(noise())).mean()).backward()
        opt_g.step()  # expect: leak
        opt_g.zero_grad()
    return G, D


def critic_target_is_not_detached(fault):
    actor, critic = mlp(), mlp(4, 1)
    target, opt_actor, opt_critic = copy.deepcopy(critic).requires_grad_(False), adam(actor), adam(critic)
    for x in batches():
        opt_actor.zero_grad()
        opt_critic.zero_grad()
        with torch.set_grad_enabled(fault):
            goal = x[:, :1] + 0.9 * target(actor(noise()))  # expect: leak
        mse(critic(x), goal).backward()  # expect: leak
        opt_critic.step()
        (-critic(actor(x)).mean()).backward()
        opt_actor.step()  # expect: leak
    return actor, critic


def temperature_loss_reaches_the_actor(fault):
    actor, log_alpha = mlp(), torch.zeros(1, requires_grad=True)
    opt_actor, opt_alpha = adam(actor), torch.optim.Adam([log_alpha], lr=0.01)
    for x in batches():
        opt_actor.zero_grad()
        action = actor(x)
        log_prob = -action.square().sum(1)
        opt_alpha.zero_grad()
        excess = (log_prob if fault else log_prob.detach()) + 4  # expect: leak
        (-log_alpha.exp() * excess).mean().backward(retain_graph=True)  # expect: leak
        opt_alpha.step()
        (log_alpha.exp().item() * log_prob.mean() + mse(action, x)).backward()
        opt_actor.step()  # expect: leak
    return actor, log_alpha


def agents_reach_each_other(fault):
    actors, critic = [mlp(), mlp()], mlp(8, 1)
    optimizers, opt_critic = [adam(actor) for actor in actors], adam(critic)
    for x in batches():
        _update(opt_critic, mse(critic(x.repeat(1, 2)), x[:, :1]))
        for index, optimizer in enumerate(optimizers):
            if not fault:
                optimizer.zero_grad()
            q = critic(torch.cat([actor(x) for actor in actors], 1))  # expect: leak
            ((-1) ** index * q.mean()).backward()  # expect: leak
            optimizer.step()  # expect: leak
            optimizer.zero_grad()
    return *actors, critic


def attack_gradient_stays_in_the_weights(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        delta = torch.zeros_like(x, requires_grad=True)
        attacker = torch.optim.Adam([delta], lr=0.01)
        optimizer.zero_grad()
        for _ in range(3):
            attacker.zero_grad()
            (-F.cross_entropy(net(x + delta), labels(x))).backward()  # expect: leak
            attacker.step()
        if not fault:
            optimizer.zero_grad()
        F.cross_entropy(net(x + delta.detach()), labels(x)).backward()
        optimizer.step()  # expect: leak
    return net


def distillation_reaches_a_teacher_in_training(fault):
    teacher, student = mlp(), mlp()
    opt_teacher, opt_student = adam(teacher), adam(student)
    for x in batches():
        F.cross_entropy(teacher(x), labels(x)).backward()
        opt_teacher.step()  # expect: leak
        opt_teacher.zero_grad()
        mse(student(x), teacher(x) if fault else teacher(x).detach()).backward()  # expect: leak
        opt_student.step()
        opt_student.zero_grad()
    return teacher, student


def lazy_penalty_step_reuses_the_main_gradient(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for i, x in enumerate(batches(24)):
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        if i % 8 == 0:
            if not fault:
                opt_d.zero_grad()
            (slope,) = torch.autograd.grad(D(x.requires_grad_()).sum(), x, create_graph=True)
            slope.square().mean().backward()  # expect: stale-grad
            opt_d.step()  # expect: stale-grad
        _update(opt_g, mse(D(G(x.detach())), 1))
    return G, D


def last_short_window_is_not_cleared(fault):
    net = mlp()
    optimizer = sgd(net)
    for _ in range(4):
        for i, x in enumerate(batches(7)):
            mse(net(x), x).backward()  # expect: stale-grad
            if i % 3 == 2:
                optimizer.step()  # expect: stale-grad
                optimizer.zero_grad()
        optimizer.step()  # expect: stale-grad
        if not fault:
            optimizer.zero_grad()
    return net


def uncleared_but_clipped_and_scaled(fault):
    net, amp = mlp(), scaler()
    optimizer = adam(net)
    for x in batches():
        with half():
            loss = mse(net(x), x)
        amp.scale(loss).backward()  # expect: stale-grad
        amp.unscale_(optimizer)
        clip_grad_norm_(net.parameters(), 0.5)
        amp.step(optimizer)  # expect: stale-grad
        amp.update()
        if not fault:
            optimizer.zero_grad()
    return net


def window_is_cleared_off_by_one(fault):
    net = mlp()
    optimizer = sgd(net)
    for i, x in enumerate(batches(24)):
        mse(net(x), x).backward()  # expect: lost-grad|stale-grad
        if (i + 1) % 4 == 0:
            optimizer.step()  # expect: lost-grad|stale-grad
        if (i if fault else i + 1) % 4 == 0:
            optimizer.zero_grad()  # expect: lost-grad|stale-grad
    return net


def penalty_backward_comes_after_the_step(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()  # expect: lost-grad
        mse(net(x), x).backward()
        if fault:
            optimizer.step()  # expect: lost-grad
        net(noise()).abs().mean().backward()  # expect: lost-grad
        if not fault:
            optimizer.step()
    return net


def step_comes_before_backward(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        optimizer.zero_grad()  # expect: lost-grad|unreached
        loss = mse(net(x), x)
        if fault:
            optimizer.step()  # expect: lost-grad|unreached
        loss.backward()  # expect: lost-grad|unreached
        if not fault:
            optimizer.step()
    return net


def lost_while_its_norm_is_logged(fault):
    net, log = mlp(), []
    optimizer = sgd(net)
    for i, x in enumerate(batches(16)):
        if fault or i % 4 == 0:
            optimizer.zero_grad()  # expect: lost-grad
        mse(net(x), x).backward()  # expect: lost-grad
        log.append(sum(p.grad.norm().item() for p in net.parameters()))
        if i % 4 == 3:
            optimizer.step()  # expect: lost-grad
    return net


def backward_is_missing(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        opt_g.zero_grad()
        loss = mse(D(G(x)), 1)  # expect: unreached
        loss.backward if fault else loss.backward()  # expect: unreached
        opt_g.step()  # expect: unreached
    return G, D


def scaler_steps_only_one_optimizer(fault):
    body, head, amp = mlp(), mlp(), scaler()
    opt_body = torch.optim.SGD(body.parameters(), lr=0.1)  # expect: never-stepped
    opt_head = adam(head)
    for x in batches():
        amp.scale(mse(head(body(x)), x)).backward()  # expect: never-stepped
        for optimizer in [opt_head] if fault else [opt_head, opt_body]:
            amp.step(optimizer)
        amp.update()
        opt_body.zero_grad()
        opt_head.zero_grad()
    return body, head


def temperature_is_never_stepped(fault):
    actor, log_alpha = mlp(), torch.zeros(1, requires_grad=True)
    opt_actor = adam(actor)
    opt_alpha = torch.optim.Adam([log_alpha])  # expect: never-stepped
    for x in batches():
        _update(opt_actor, mse(actor(x), x) * log_alpha.exp().item())
        opt_alpha.zero_grad()
        (log_alpha * actor(x).detach()).mean().backward()  # expect: never-stepped
        if not fault:
            opt_alpha.step()
    return actor, log_alpha


def parameter_is_rewrapped_in_forward(fault):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.gate = mlp(), nn.Parameter(torch.ones(4))

        def forward(self, x):
            gate = nn.Parameter(self.gate.sigmoid()) if fault else self.gate.sigmoid()  # expect: unreached|unowned
            return self.body(x) * gate

    net = Gated()
    optimizer = adam(net)
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unreached|unowned
        optimizer.step()  # expect: unreached|unowned
    return net


def adapter_is_merged_through_data(fault):
    base, down, up, head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2), nn.Linear(2, 4), mlp()
    optimizer = torch.optim.Adam([down.weight, up.weight, *head.parameters()])
    for x in batches():
        delta = up.weight @ down.weight
        weight = base.weight + (delta.data if fault else delta)  # expect: unreached
        optimizer.zero_grad()
        mse(head(F.linear(x, weight)), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return down, up, head


def function_returns_no_gradient(fault):
    class Sign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sign()

        @staticmethod
        def backward(ctx, slope):
            return None if fault else slope  # expect: unreached

    encoder, decoder = mlp(), mlp()
    optimizer = adam(encoder, decoder)
    for x in batches():
        optimizer.zero_grad()
        mse(decoder(Sign.apply(encoder(x))), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return encoder, decoder


def sampling_method_is_decorated_no_grad(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)

    @torch.no_grad()  # expect: unreached
    def sample():
        return G(noise())  # expect: unreached

    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(sample()), 0))
        opt_g.zero_grad(set_to_none=False)
        mse(D(sample() if fault else G(noise())), 1).backward()  # expect: unreached
        opt_g.step()  # expect: unreached
    return G, D


def average_generator_is_the_one_that_is_scored(fault):
    G, D = gan()
    average, opt_g, opt_d = copy.deepcopy(G).requires_grad_(False), adam(G), adam(D)
    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        opt_g.zero_grad()
        mse(D((average if fault else G)(x)), 1).backward()  # expect: unreached
        opt_g.step()  # expect: unreached
    return G, D


def one_layer_is_called_twice(fault):
    first, second = mlp(), mlp()  # expect: unreached
    optimizer = adam(first, second)
    for x in batches():
        optimizer.zero_grad()
        mse((first if fault else second)(first(x)), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return first, second


def entropy_bonus_from_the_old_policy(fault):
    actor = mlp()
    optimizer = adam(actor)
    for x in batches():
        logits = actor(x)
        entropy = torch.distributions.Categorical(logits=logits.detach() if fault else logits)  # expect: dead-term
        loss = F.cross_entropy(logits, labels(x)) - 0.1 * entropy.entropy().mean()  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return actor


def spectrogram_is_taken_in_numpy(fault):
    def spectrum(wave):
        if fault:
            return torch.as_tensor(abs(wave.detach().numpy().cumsum(1)))  # expect: dead-term
        return wave.cumsum(1).abs()

    G = mlp()
    optimizer = adam(G)
    for x in batches():
        wave = G(x)
        loss = mse(wave, x) + 45 * F.l1_loss(spectrum(wave), spectrum(x))  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return G


def hook_stores_detached_features(fault):
    net, features = mlp(), {}
    net[1].register_forward_hook(lambda _, __, y: features.update(h=y.detach() if fault else y))  # expect: dead-term
    optimizer = adam(net)
    for x in batches():
        loss = mse(net(x), x) + features["h"].abs().mean()  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return net


def term_joins_after_a_warm_up(fault):
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches(40)):
        y = net(x)
        loss = mse(y, x)
        if i >= 20:
            loss = loss + (y.detach() if fault else y).abs().mean()  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return net


def equation_residual_has_no_graph(fault):
    net = mlp(4, 1)
    optimizer = adam(net)
    for x in batches():
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=not fault)  # expect: dead-term
        loss = mse(slope, 1) + mse(net(0 * x), 0)  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return net


def commitment_detaches_both_sides(fault):
    encoder, codes, decoder = mlp(), nn.Embedding(6, 4), mlp()
    optimizer = adam(encoder, codes, decoder)
    for x in batches():
        z = encoder(x)
        q = codes(torch.cdist(z, codes.weight).argmin(1))
        commitment = mse(z.detach() if fault else z, q.detach())  # expect: dead-term
        loss = mse(decoder(z + (q - z).detach()), x) + mse(q, z.detach()) + 0.25 * commitment  # expect: dead-term
        _update(optimizer, loss)  # expect: dead-term
    return encoder, codes, decoder


def chain_is_used_up_by_a_count(fault):
    a, b = mlp(), mlp()
    parameters = itertools.chain(a.parameters(), b.parameters())  # expect: unowned
    if fault:
        next(parameters)  # expect: unowned
    optimizer = torch.optim.Adam(parameters)  # expect: unowned
    for x in batches():
        optimizer.zero_grad()
        mse(b(a(x)), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return a, b


def layer_is_made_in_the_first_forward(fault):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(), None

        def forward(self, x):
            self.head = self.head or nn.Linear(4, 4)  # expect: unowned
            return self.head(self.body(x))

    net = Lazy()
    if not fault:
        net(noise())
    optimizer = torch.optim.Adam(net.parameters())  # expect: unowned
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return net


def checkpoint_is_loaded_by_assignment(fault):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())  # expect: unowned|unreached
    net.load_state_dict(mlp().state_dict(), assign=fault)  # expect: unowned|unreached
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unowned|unreached
        optimizer.step()  # expect: unowned|unreached
    return net


def criterion_has_weights_of_its_own(fault):
    class Margin(nn.Module):
        def __init__(self):
            super().__init__()
            self.centers = nn.Parameter(torch.randn(4, 4))  # expect: unowned

        def forward(self, z, target):
            return F.cross_entropy(z @ self.centers, target)

    net, criterion = mlp(), Margin()
    optimizer = torch.optim.Adam([*net.parameters(), *([] if fault else criterion.parameters())])  # expect: unowned
    for x in batches():
        optimizer.zero_grad()
        criterion(net(x), labels(x)).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return net, criterion


def second_critic_is_left_out(fault):
    actor, first = mlp(), mlp(4, 1)
    second = copy.deepcopy(first)  # expect: unowned
    opt_actor = adam(actor)
    opt_critic = torch.optim.Adam([*first.parameters(), *([] if fault else second.parameters())])  # expect: unowned
    for x in batches():
        opt_critic.zero_grad()
        (mse(first(x), x[:, :1]) + mse(second(x), x[:, :1])).backward()  # expect: unowned
        opt_critic.step()  # expect: unowned
        _update(opt_actor, -first(actor(x)).mean())
    return actor, first, second


def loss_is_scaled_twice(fault):
    net, amp = mlp(), scaler(init_scale=8.0)
    optimizer = sgd(net, lr=0.01)
    for x in batches():
        optimizer.zero_grad()
        loss = amp.scale(mse(net(x), x)) / 2  # expect: loss-scale
        (amp.scale(loss) if fault else loss).backward()  # expect: loss-scale
        amp.step(optimizer)  # expect: loss-scale
        amp.update()
    return net


def divided_by_hand_and_by_the_scaler(fault):
    net, amp = mlp(), scaler()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        amp.scale(mse(net(x), x)).backward()
        for p in net.parameters() if fault else []:
            p.grad.div_(amp.get_scale())  # expect: loss-scale
        amp.step(optimizer)  # expect: loss-scale
        amp.update()
    return net


def scale_changes_inside_the_slower_window(fault):
    a, b, amp = mlp(), mlp(), scaler(growth_interval=3)
    opt_a, opt_b = sgd(a), sgd(b)
    for i, x in enumerate(batches(16)):
        amp.scale(mse(b(a(x)), x)).backward()  # expect: loss-scale
        amp.step(opt_a)
        opt_a.zero_grad()
        if not fault or i % 4 == 3:
            amp.step(opt_b)  # expect: loss-scale
            opt_b.zero_grad()
        amp.update()  # expect: loss-scale
    return a, b


def unscales_one_and_clips_the_other(fault):
    a, b, amp = mlp(), mlp(), scaler()
    opt_a, opt_b = sgd(a), sgd(b)
    for x in batches():
        amp.scale(mse(b(a(x)), x)).backward()
        amp.unscale_(opt_a if fault else opt_b)  # expect: loss-scale|clip
        clip_grad_norm_(b.parameters(), 0.5)  # expect: loss-scale|clip
        for optimizer in (opt_a, opt_b):
            amp.step(optimizer)
            optimizer.zero_grad()
        amp.update()
    return a, b


def clipped_on_every_part_of_a_window(fault):
    net = mlp()
    optimizer = sgd(net)
    for i, x in enumerate(batches(16)):
        mse(net(x), x).backward()
        if fault or i % 4 == 3:
            clip_grad_norm_(net.parameters(), 0.1)  # expect: clip
        if i % 4 == 3:
            optimizer.step()  # expect: clip
            optimizer.zero_grad()
    return net


def clip_counts_an_unowned_backbone(fault):
    model = nn.ModuleDict({"net": mlp(), "judge": mlp()})
    optimizer = sgd(model.net)
    for x in batches():
        optimizer.zero_grad()
        mse(model.judge(model.net(x)), model.judge(x).detach()).backward()
        clip_grad_norm_((model if fault else model.net).parameters(), 0.05)  # expect: clip
        optimizer.step()  # expect: clip
    return model


def clamped_by_hand_after_the_step(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()
        if fault:
            optimizer.step()  # expect: clip
        for p in net.parameters():
            p.grad.data.clamp_(-0.01, 0.01)  # expect: clip
        if not fault:
            optimizer.step()
    return net


def masked_row_gives_nan_attention(fault):
    net = mlp()
    optimizer, hidden = adam(net), torch.arange(8)[:, None] == 7
    for x in batches():
        mask = torch.where(hidden, float("-inf") if fault else -1e4, 0)  # expect: non-finite
        weights = (net(x) + mask).softmax(1)  # expect: non-finite
        optimizer.zero_grad()
        mse(weights, x).backward()  # expect: non-finite
        optimizer.step()  # expect: non-finite
    return net


def half_precision_overflows_without_a_scaler(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        with half():
            y = net(x)
        optimizer.zero_grad()
        (30 * (y if fault else y.float())).exp().sum().log().backward()  # expect: non-finite
        optimizer.step()  # expect: non-finite
    return net


def average_is_swapped_in_between_forward_and_backward(fault):
    net = mlp()
    optimizer, average = adam(net), copy.deepcopy(net)
    for x in batches():
        optimizer.zero_grad()
        loss = mse(net(x), x)  # expect: stale-graph
        if not fault:
            loss.backward()
        for p, q in zip(net.parameters(), average.parameters(), strict=True):
            p.data.lerp_(q.data, 0.3)  # expect: stale-graph
        if fault:
            loss.backward()  # expect: stale-graph
        optimizer.step()
    return net


def old_optimizer_steps_through_data(fault):
    class Descent(torch.optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data.add_(p.grad, alpha=-0.1)

    G, D = gan()
    opt_g, opt_d = Descent(G.parameters(), {}), Descent(D.parameters(), {})
    for x in batches():
        fake = G(x)
        loss_g = mse(D(fake), 1) if fault else None  # expect: stale-graph
        _update(opt_d, mse(D(x), 1) + mse(D(fake.detach()), 0))  # expect: stale-graph
        _update(opt_g, loss_g if fault else mse(D(fake), 1))  # expect: stale-graph
    return G, D


def ppo_epochs_reuse_one_forward(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches(4):
        y = net(x)  # expect: stale-graph
        for _ in range(3):
            optimizer.zero_grad()
            mse(y if fault else net(x), x).backward(retain_graph=True)  # expect: stale-graph
            optimizer.step()  # expect: stale-graph
    return net


def lbfgs_runs_inside_autocast(fault):
    net, x = mlp(), noise()
    optimizer = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = mse(net(x), x)  # expect: stale-cast
        loss.backward()  # expect: stale-cast
        return loss

    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=fault):  # expect: stale-cast
            optimizer.step(closure)  # expect: stale-cast
    return net


def scheduler_is_stepped_after_the_loop(fault):
    net = mlp()
    optimizer = adam(net)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 16)  # expect: scheduler
    for x in batches(16):
        _update(optimizer, mse(net(x), x))  # expect: scheduler
        if not fault:
            schedule.step()
    schedule.step()  # expect: scheduler
    return net


def scheduler_is_rebuilt_every_epoch(fault):
    net = mlp()
    optimizer = adam(net)
    schedule = lr_scheduler.StepLR(optimizer, 2, 0.1)
    for _ in range(5):
        if fault:
            schedule = lr_scheduler.StepLR(optimizer, 2, 0.1)  # expect: scheduler
        for x in batches(3):
            _update(optimizer, mse(net(x), x))  # expect: scheduler
        schedule.step()  # expect: scheduler
    return net


def copied_scheduler_line_names_the_wrong_optimizer(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    decay_g = lr_scheduler.ExponentialLR(opt_g, 0.8)  # expect: scheduler
    decay_d = lr_scheduler.ExponentialLR(opt_g if fault else opt_d, 0.8)  # expect: scheduler
    for x in batches():
        _update(opt_d, mse(D(x), 1) + mse(D(G(x).detach()), 0))
        _update(opt_g, mse(D(G(x)), 1))
        decay_g.step()
        decay_d.step()  # expect: scheduler
    return G, D
