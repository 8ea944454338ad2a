"""Whose gradient a step uses: leak, stale-grad, lost-grad and never-stepped."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.audit.generalisation.kit import adam, batches, gan, labels, mlp, mse, noise, sgd


def helper_clears_after_its_step(fault):
    def update(optimizer, loss):
        if not fault:
            optimizer.zero_grad()
        loss.backward()  # expect: leak
        optimizer.step()  # expect: leak
        optimizer.zero_grad(set_to_none=False)

    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        update(opt_d, mse(D(x), 1) + mse(D(G(noise()).detach()), 0))  # expect: leak
        update(opt_g, mse(D(G(noise())), 1))  # expect: leak
    return G, D


def five_critic_steps_for_each_generator_step(fault):
    G, D = gan()
    opt_g, opt_d = sgd(G), sgd(D)
    for i, x in enumerate(batches(20)):
        (D(G(noise()).detach()).mean() - D(x).mean()).backward()
        opt_d.step()  # expect: leak
        D.zero_grad()
        for p in D.parameters():
            p.data.clamp_(-0.3, 0.3)
        if i % 5 == 4:
            D.requires_grad_(fault)
            (-D(G(noise())).mean()).backward()  # expect: leak
            opt_g.step()
            G.zero_grad()
            D.requires_grad_(True)
    return G, D


def adversarial_term_starts_late(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for i, x in enumerate(batches(80)):
        fake = G(x)
        loss = mse(fake, x) + (mse(D(fake), 1) if i >= 60 else 0)
        loss.backward()  # expect: leak
        opt_g.step()
        opt_g.zero_grad()
        if i >= 60:
            if not fault:
                opt_d.zero_grad()
            (mse(D(x), 1) + mse(D(fake.detach()), 0)).backward()
            opt_d.step()  # expect: leak
            opt_d.zero_grad()
    return G, D


def domain_classifier_reaches_the_encoder(fault):
    encoder, head, domain = mlp(), mlp(), mlp(4, 1)
    opt, opt_domain = adam(encoder, head), adam(domain)
    for x in batches():
        opt.zero_grad()
        source, target = encoder(x), encoder(x + 1)
        pair = (source, target) if fault else (source.detach(), target.detach())  # expect: leak
        (F.cross_entropy(head(source), labels(x)) + mse(domain(target), 1)).backward(retain_graph=True)
        opt_domain.zero_grad()
        (mse(domain(pair[0]), 1) + mse(domain(pair[1]), 0)).backward()  # expect: leak
        opt.step()  # expect: leak
        opt_domain.step()
    return encoder, head, domain


def temperature_gets_the_actor_loss(fault):
    actor, log_alpha = mlp(), torch.zeros(1, requires_grad=True)
    opt_actor, opt_alpha = adam(actor), torch.optim.Adam([log_alpha], lr=0.01)
    for x in batches():
        action = actor(x)
        log_prob = -action.square().sum(1)
        alpha = log_alpha.exp() if fault else log_alpha.exp().detach()  # expect: leak
        opt_actor.zero_grad()
        opt_alpha.zero_grad()
        ((alpha * log_prob).mean() + mse(action, x)).backward()  # expect: leak
        (-log_alpha * (log_prob.detach() + 4)).mean().backward()
        opt_actor.step()
        opt_alpha.step()  # expect: leak
    return actor, log_alpha


def advantage_keeps_the_value_graph(fault):
    actor, critic = mlp(), mlp(4, 1)
    opt_actor, opt_critic = adam(actor), adam(critic)
    for x in batches():
        policy = torch.distributions.Categorical(logits=actor(x))
        action = policy.sample()
        error = (action == labels(x)).float() - critic(x).squeeze(1)
        advantage = error if fault else error.detach()  # expect: leak
        opt_actor.zero_grad()
        opt_critic.zero_grad()
        (-policy.log_prob(action) * advantage).mean().backward(retain_graph=True)  # expect: leak
        error.square().mean().backward()
        opt_actor.step()
        opt_critic.step()  # expect: leak
    return actor, critic


def mutual_learning_without_detach(fault):
    a, b = mlp(), mlp()
    opt_a, opt_b = sgd(a), sgd(b)
    for x in batches():
        opt_a.zero_grad()
        opt_b.zero_grad()
        for student, peer, optimizer in ((a, b, opt_a), (b, a, opt_b)):
            target = peer(x) if fault else peer(x).detach()  # expect: leak
            output = student(x)
            (F.cross_entropy(output, labels(x)) + mse(output, target)).backward()  # expect: leak
            optimizer.step()  # expect: leak
    return a, b


def architecture_search_alternates(fault):
    net, alpha = mlp(), torch.zeros(4, requires_grad=True)
    opt_w, opt_alpha = sgd(net), torch.optim.Adam([alpha], lr=0.01)
    for x, held_out in zip(batches(), batches(), strict=True):
        opt_alpha.zero_grad()
        mse(net(held_out * alpha.softmax(0)), held_out).backward()  # expect: leak
        opt_alpha.step()
        if not fault:
            opt_w.zero_grad()
        mse(net(x * alpha.softmax(0)), x).backward()
        opt_w.step()  # expect: leak
        opt_w.zero_grad()
    return net, alpha


def two_discriminators_one_forgotten(fault):
    G, ds = mlp(), [mlp(4, 1), mlp(4, 1)]
    opt_g, opts = adam(G), [adam(d) for d in ds]
    for x in batches():
        fake = G(x)
        opt_g.zero_grad()
        sum(mse(d(fake), 1) for d in ds).backward()  # expect: leak
        opt_g.step()
        for optimizer in opts[:1] if fault else opts:
            optimizer.zero_grad()
        for d, optimizer in zip(ds, opts, strict=True):
            mse(d(x), 1).backward()
            mse(d(fake.detach()), 0).backward()
            optimizer.step()  # expect: leak
            optimizer.zero_grad()
    return G, *ds


def zero_grad_is_named_but_not_called(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad if fault else optimizer.zero_grad()  # expect: stale-grad
        mse(net(x), x).backward()  # expect: stale-grad
        optimizer.step()  # expect: stale-grad
    return net


def cleared_once_an_epoch(fault):
    net = mlp()
    optimizer = adam(net)
    for _ in range(3):
        optimizer.zero_grad()  # expect: stale-grad
        for x in batches(4):
            mse(net(x), x).backward()  # expect: stale-grad
            optimizer.step()  # expect: stale-grad
            if not fault:
                optimizer.zero_grad()
    return net


def module_zero_grad_misses_the_loss_weights(fault):
    net, log_variance = mlp(), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.Adam([*net.parameters(), log_variance], lr=0.01)
    for x in batches():
        (net if fault else optimizer).zero_grad(set_to_none=False)  # expect: stale-grad
        (mse(net(x), x) * (-log_variance).exp() + log_variance).backward()  # expect: stale-grad
        optimizer.step()  # expect: stale-grad
    return net, log_variance


def steps_on_every_part_of_a_window(fault):
    net = mlp()
    optimizer = sgd(net)
    for i, x in enumerate(batches(16)):
        (mse(net(x), x) / 4).backward()  # expect: stale-grad
        if fault or i % 4 == 3:
            optimizer.step()  # expect: stale-grad
        if i % 4 == 3:
            optimizer.zero_grad()  # expect: stale-grad
    return net


def generator_steps_when_it_had_no_backward(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for i, x in enumerate(batches()):
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(G(x).detach()), 0)).backward()
        opt_d.step()
        if i % 3 == 0:
            opt_g.zero_grad()
            mse(D(G(x)), 1).backward()  # expect: stale-grad
        if fault or i % 3 == 0:
            opt_g.step()  # expect: stale-grad
    return G, D


def closure_does_not_clear(fault):
    net, x = mlp(), noise()
    optimizer = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=3)

    def closure():
        if not fault:
            optimizer.zero_grad()
        loss = mse(net(x), x)
        loss.backward()  # expect: stale-grad
        return loss

    for _ in range(5):
        optimizer.step(closure)  # expect: stale-grad
    return net


def cleared_between_backward_and_step(fault):
    net = mlp()
    optimizer = torch.optim.AdamW(net.parameters())
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: lost-grad
        if fault:
            optimizer.zero_grad()  # expect: lost-grad
        optimizer.step()  # expect: lost-grad
    return net


def cleared_between_real_and_fake(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        D.zero_grad()
        mse(D(x), 1).backward()  # expect: lost-grad
        if fault:
            D.zero_grad()  # expect: lost-grad
        mse(D(G(noise()).detach()), 0).backward()
        opt_d.step()  # expect: lost-grad
        G.zero_grad()
        mse(D(G(noise())), 1).backward()
        opt_g.step()
    return G, D


def whole_model_cleared_inside_a_window(fault):
    model = nn.ModuleDict({"G": mlp(), "D": mlp(4, 1)})
    opt_g, opt_d = adam(model.G), adam(model.D)
    for i, x in enumerate(batches(16)):
        mse(model.D(model.G(x)), 1).backward(inputs=list(model.G.parameters()))  # expect: lost-grad
        if i % 2:
            opt_g.step()  # expect: lost-grad
            opt_g.zero_grad()
        (model if fault else model.D).zero_grad()  # expect: lost-grad
        (mse(model.D(x), 1) + mse(model.D(model.G(x).detach()), 0)).backward()
        opt_d.step()
    return model


def task_loop_clears_each_task(fault):
    trunk, heads = mlp(), [mlp(), mlp(), mlp()]
    optimizer = adam(trunk, *heads)
    for x in batches():
        for i, head in enumerate(heads):
            if fault or i == 0:
                optimizer.zero_grad(set_to_none=False)  # expect: lost-grad|unreached
            mse(head(trunk(x)), x * i).backward()  # expect: lost-grad|unreached
        optimizer.step()  # expect: lost-grad|unreached
    return trunk, *heads


def attack_clears_the_clean_loss(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        F.cross_entropy(net(x), labels(x)).backward()  # expect: lost-grad
        probe = x.clone().requires_grad_()
        if fault:
            net.zero_grad()  # expect: lost-grad
        (slope,) = torch.autograd.grad(F.cross_entropy(net(probe), labels(x)), probe)
        F.cross_entropy(net(x + 0.1 * slope.sign()), labels(x)).backward()
        optimizer.step()  # expect: lost-grad
    return net


def wrong_optimizer_is_stepped(fault):
    G, D = gan()
    opt_g = adam(G)  # expect: never-stepped|stale-grad
    opt_d = adam(D)
    for x in batches():
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(G(x).detach()), 0)).backward()
        opt_d.step()
        opt_g.zero_grad()
        mse(D(G(x)), 1).backward()  # expect: never-stepped|stale-grad
        (opt_d if fault else opt_g).step()  # expect: never-stepped|stale-grad
    return G, D


def decoder_optimizer_is_forgotten(fault):
    encoder, decoder = mlp(), mlp()
    opt_encoder = torch.optim.Adam(encoder.parameters())
    opt_decoder = torch.optim.Adam(decoder.parameters())  # expect: never-stepped
    for x in batches():
        opt_encoder.zero_grad()
        opt_decoder.zero_grad()
        mse(decoder(encoder(x)), x).backward()  # expect: never-stepped
        opt_encoder.step()
        if not fault:
            opt_decoder.step()
    return encoder, decoder


def window_never_closes(fault):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())  # expect: never-stepped
    for _ in range(8):
        for i, x in enumerate(batches(3)):
            mse(net(x), x).backward()  # expect: never-stepped
            if (i + 1) % (4 if fault else 3) == 0:
                optimizer.step()
                optimizer.zero_grad()
    return net
