"""Longer programs, written as classes, in the manner of reinforcement learning and speech code."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, parametrizations

from tests.audit.generalisation.kit import adam, batches, gan, half, labels, mlp, mse, noise, scaler, sgd


class _Trainable:
    """A network with its optimizer. All networks share these lines."""

    def __init__(self, *networks):
        self.networks, self.optimizer = nn.ModuleList(networks), adam(*networks)

    def __call__(self, x):
        return self.networks[0](x)

    def learn(self, loss, **options):
        self.optimizer.zero_grad()
        loss.backward(**options)
        clip_grad_norm_(self.networks.parameters(), 0.5)
        self.optimizer.step()


def world_model_actor_and_value():
    world, actor, value = _Trainable(mlp()), _Trainable(mlp()), _Trainable(mlp(4, 1))
    for x in batches():
        world.learn(mse(world(x), x.roll(1, 1)))
        states = [x]
        for _ in range(3):
            states.append(world(states[-1] + actor(states[-1].detach())))
        returns = value(torch.stack(states))
        actor.learn(-returns.mean())
        value.learn(mse(value(torch.stack(states).detach()), returns.detach() + 1))
    return world.networks, actor.networks, value.networks


def encoder_shared_by_critic_and_decoder():
    encoder = mlp()
    critic, decoder, actor = _Trainable(mlp(4, 1), encoder), _Trainable(mlp(), encoder), _Trainable(mlp(), encoder)
    for x in batches():
        critic.learn(mse(critic(encoder(x)), x[:, :1]))
        actor.learn(-critic(actor(encoder(x).detach())).mean())
        decoder.learn(mse(decoder(encoder(x)), x))
    return critic.networks, decoder.networks, actor.networks


def agents_share_one_update_method():
    actors, critics = [_Trainable(mlp()) for _ in range(3)], [_Trainable(mlp(12, 1)) for _ in range(3)]
    for x in batches(8):
        for actor, critic in zip(actors, critics, strict=True):
            critic.learn(mse(critic(x.repeat(1, 3)), x[:, :1]))
            actor.learn(-critic(torch.cat([each(x) for each in actors], 1)).mean())
    return [each.networks for each in actors + critics]


def target_network_sits_in_the_optimizer():
    agent = nn.ModuleDict({"online": mlp(), "target": mlp()})
    optimizer = adam(agent)
    for i, x in enumerate(batches()):
        with torch.no_grad():
            goal = x + 0.9 * agent.target(noise())
        optimizer.zero_grad()
        mse(agent.online(x), goal).backward()
        optimizer.step()
        if i % 5 == 4:
            agent.target.load_state_dict(agent.online.state_dict())
    return agent


def curiosity_bonus_is_a_constant_reward():
    policy, predictor, fixed = mlp(), mlp(), mlp()
    optimizer = adam(policy, predictor)
    for x in batches():
        surprise = (predictor(x) - fixed(x).detach()).square().mean(1)
        choice = torch.distributions.Categorical(logits=policy(x))
        loss = -(choice.log_prob(choice.sample()) * (x[:, 0] + surprise.detach())).mean() + surprise.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return policy, predictor


def lagrangian_ascends_while_the_model_descends():
    net, multiplier = mlp(), torch.ones((), requires_grad=True)
    primal, dual = adam(net), torch.optim.SGD([multiplier], lr=0.1, maximize=True)
    for x in batches():
        y = net(x)
        (mse(y, x) + multiplier * (y.square().mean() - 0.1)).backward()
        for optimizer in (primal, dual):
            optimizer.step()
            optimizer.zero_grad()
        multiplier.data.clamp_(min=0)
    return net, multiplier


def dual_loss_keeps_a_constant_term():
    actor, log_eta = _Trainable(mlp()), torch.zeros((), requires_grad=True)
    opt_eta = torch.optim.Adam([log_eta])
    for x in batches():
        q = actor(x).detach()
        opt_eta.zero_grad()
        eta = log_eta.exp()
        (0.1 * eta + q.max() + eta * ((q - q.max()) / eta).exp().mean().log()).backward()
        opt_eta.step()
        actor.learn(mse(actor(x), x))
    return actor.networks, log_eta


def natural_gradient_is_applied_by_hand():
    actor, critic = mlp(), _Trainable(mlp(4, 1))
    for x in batches():
        critic.learn(mse(critic(x), x[:, :1]))
        actor.zero_grad()
        (actor(x) * critic(x).detach()).mean().backward()
        with torch.no_grad():
            for p in actor.parameters():
                p -= 0.1 * p.grad
    return actor, critic.networks


def task_weights_balance_gradient_norms():
    trunk, heads, weights = mlp(), nn.ModuleList([mlp(), mlp()]), torch.ones(2, requires_grad=True)
    opt, opt_weights = adam(trunk, heads), torch.optim.Adam([weights])
    for x in batches():
        losses = weights * torch.stack([mse(head(trunk(x)), i * x) for i, head in enumerate(heads)])
        opt.zero_grad()
        losses.sum().backward(retain_graph=True)
        norms = torch.stack([torch.autograd.grad(t, trunk[2].weight, create_graph=True)[0].norm() for t in losses])
        opt_weights.zero_grad()
        (norms - norms.mean().detach()).abs().sum().backward(inputs=[weights])
        opt.step()
        opt_weights.step()
    return trunk, heads, weights


def auxiliary_head_has_its_own_optimizer():
    body, head, auxiliary = mlp(), mlp(), mlp()
    opt, opt_auxiliary = adam(body, head), adam(auxiliary)
    for x in batches():
        opt.zero_grad()
        opt_auxiliary.zero_grad()
        h = body(x)
        mse(auxiliary(h), -x).backward(retain_graph=True)
        opt_auxiliary.step()
        mse(head(h), x).backward()
        opt.step()
    return body, head, auxiliary


def regulariser_has_a_backward_of_its_own():
    encoder, decoder = mlp(), mlp()
    optimizers = adam(encoder), adam(decoder)
    for x in batches():
        z = encoder(x)
        z.square().mean().backward(retain_graph=True)
        mse(decoder(z), x).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return encoder, decoder


def weight_penalty_on_the_decoder_comes_apart():
    encoder, decoder = mlp(), mlp()
    optimizers = adam(encoder), adam(decoder)
    for x in batches():
        mse(decoder(encoder(x)), x).backward()
        (0.01 * sum(p.abs().sum() for p in decoder.parameters())).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return encoder, decoder


def paired_and_unpaired_batches_share_a_decoder():
    encoder, decoder = mlp(), mlp()
    opt_encoder, opt_decoder = adam(encoder), adam(decoder)
    for x in batches():
        opt_encoder.zero_grad()
        opt_decoder.zero_grad()
        mse(decoder(encoder(x)), x).backward()
        mse(decoder(x + 0.1 * noise()), x).backward()
        opt_encoder.step()
        opt_decoder.step()
    return encoder, decoder


def balancer_sends_one_mixed_gradient():
    G, D = map(_Trainable, gan())
    for x in batches():
        fake = G(x)
        D.learn(mse(D(x), 1) + mse(D(fake.detach()), 0))
        slopes = [torch.autograd.grad(t, fake, retain_graph=True)[0] for t in (mse(fake, x), mse(D(fake), 1))]
        G.learn(fake, gradient=sum(slope / slope.norm() for slope in slopes))
    return G.networks, D.networks


def adaptive_weight_and_a_late_discriminator():
    G, D = map(_Trainable, gan())
    for i, x in enumerate(batches(16)):
        fake, factor = G(x), float(i >= 10)
        near, fool = mse(fake, x), -D(fake).mean()
        a, b = (torch.autograd.grad(t, G.networks[0][2].weight, retain_graph=True)[0].norm() for t in (near, fool))
        G.learn(near + factor * (a / (b + 1e-4)).detach() * fool)
        D.learn(factor * (F.relu(1 - D(x)).mean() + F.relu(1 + D(fake.detach())).mean()))
    return G.networks, D.networks


def relativistic_loss_holds_the_real_score_fixed():
    G, D = map(_Trainable, gan())
    for x in batches():
        fake = G(x)
        real_score, fake_score = D(x).detach(), D(fake)
        G.learn(F.softplus(real_score - fake_score.mean()).mean() + F.softplus(real_score.mean() - fake_score).mean())
        D.learn(F.softplus(D(fake.detach()) - D(x)).mean())
    return G.networks, D.networks


def one_value_function_serves_both_players():
    G, D = map(_Trainable, gan())

    def value(x):
        return F.logsigmoid(D(x)).mean() + F.logsigmoid(-D(G(noise()))).mean()

    for x in batches():
        D.learn(-value(x))
        G.learn(value(x))
    return G.networks, D.networks


def one_value_function_with_the_idle_player_frozen():
    G, D = map(_Trainable, gan())
    for x in batches():
        for player, idle, sign in ((D, G, -1), (G, D, 1)):
            player.networks.requires_grad_(True)
            idle.networks.requires_grad_(False)
            player.learn(sign * (D(x).mean() - D(G(noise())).mean()))
    return G.networks, D.networks


def unrolled_discriminator_is_restored():
    G, D = map(_Trainable, gan())
    for x in batches(8):
        D.learn(mse(D(x), 1) + mse(D(G(noise())), 0))
        saved = copy.deepcopy(D.networks.state_dict())
        for _ in range(2):
            D.learn(mse(D(x), 1) + mse(D(G(noise())), 0))
        G.learn(mse(D(G(noise())), 1))
        D.networks.load_state_dict(saved)
    return G.networks, D.networks


def old_spectral_norm_and_batch_statistics_move_between_forwards():
    G = _Trainable(nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)))
    D = _Trainable(nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    for x in batches():
        fake = G(noise())
        D.learn(D(fake.detach()).mean() - D(x).mean())
        G.learn(-D(fake).mean())
    return G.networks, D.networks


def both_losses_first_then_each_player_in_turn():
    G, D = gan()
    opt_g, opt_d = adam(G, fused=True), adam(D, fused=True)
    for x in batches():
        fake = G(x)
        loss_g, loss_d = mse(D(fake), 1), mse(D(x), 1) + mse(D(fake), 0)
        opt_g.zero_grad()
        loss_g.backward(retain_graph=True)
        opt_g.step()
        opt_d.zero_grad()
        loss_d.backward(inputs=list(D.parameters()))
        opt_d.step()
    return G, D


def embedding_is_renormalised_and_queue_is_overwritten():
    table, net, queue = nn.Embedding(4, 4, max_norm=1.0), mlp(), noise()
    learner = _Trainable(net, table)
    for x in batches():
        z = net(table(labels(x)))
        logits = z @ queue.clone().T
        queue.copy_(z.detach())
        learner.learn(F.cross_entropy(logits, torch.arange(8)))
    return table, net


def coordinate_descent_with_one_optimizer():
    users, items = mlp(), mlp()
    learner = _Trainable(users, items)
    for i, x in enumerate(batches(24)):
        u, v = users(x), items(x)
        learner.learn(mse(u.detach() * v if i >= 16 else u * v.detach(), x))
    return users, items


def calibration_after_training():
    net, temperature = _Trainable(mlp()), nn.Parameter(torch.ones(()))
    for x in batches():
        net.learn(F.cross_entropy(net(x), labels(x)))
    optimizer = torch.optim.LBFGS([temperature], max_iter=5, lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x) / temperature, labels(x))
        loss.backward()
        return loss

    optimizer.step(closure)
    return net.networks, temperature


def optimizer_and_scheduler_are_rebuilt_on_resume():
    net = mlp()
    optimizer = adam(net)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for _ in range(3):
        saved = optimizer.state_dict(), schedule.state_dict()
        optimizer = adam(net)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        optimizer.load_state_dict(saved[0])
        schedule.load_state_dict(saved[1])
        for x in batches(6):
            optimizer.zero_grad()
            mse(net(x), x).backward()
            optimizer.step()
        schedule.step()
    return net


def one_long_epoch_then_the_scheduler():
    net = _Trainable(mlp())
    schedule = torch.optim.lr_scheduler.ExponentialLR(net.optimizer, 0.9)
    for _ in range(10):
        for i, x in enumerate(batches(40)):
            net.learn(mse(net(x), x))
            if i == 19:
                return net.networks
        schedule.step()
    return net.networks


def warm_up_steps_an_empty_optimizer_first():
    net = _Trainable(mlp())
    net.optimizer.zero_grad()
    net.optimizer.step()
    mse(net(noise()), 0).backward()  # a dry run, to see that memory suffices
    for x in batches():
        net.learn(mse(net(x), x))
    return net.networks


def step_comes_at_the_top_of_the_next_iteration():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        mse(net(x), x).backward()
    return net


def gradient_decays_in_place_as_momentum():
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        mse(net(x), x).backward()
        optimizer.step()
        for p in net.parameters():
            p.grad.mul_(0.9)
    return net


def last_layer_gradient_is_cancelled_at_first():
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches(16)):
        optimizer.zero_grad()
        mse(net(x), x).backward()
        for p in net[2].parameters() if i < 10 else []:
            p.grad = None
        optimizer.step()
    return net


def episodic_memory_projects_the_gradient():
    net = mlp()
    optimizer, memory = sgd(net), noise()
    for x in batches():
        flat = []
        for data, target in ((memory, -memory), (x, x)):
            optimizer.zero_grad()
            mse(net(data), target).backward()
            flat.append(nn.utils.parameters_to_vector(p.grad for p in net.parameters()))
        old, new = flat
        if old @ new < 0:
            nn.utils.vector_to_parameters(new - old @ new / (old @ old) * old, [p.grad for p in net.parameters()])
        optimizer.step()
    return net


def gradients_live_in_one_flat_buffer():
    net = mlp()
    sizes = [p.numel() for p in net.parameters()]
    optimizer, buffer = sgd(net), torch.zeros(sum(sizes))
    for p, part in zip(net.parameters(), buffer.split(sizes), strict=True):
        p.grad = part.view_as(p).detach()
    for x in batches():
        buffer.zero_()
        mse(net(x), x).backward()
        optimizer.step()
    return net


def cleared_in_unusual_ways():
    net = mlp()
    optimizer = sgd(net)
    ways = [lambda p: p.grad.data.fill_(0), lambda p: p.grad.detach().mul_(0), lambda p: delattr(p, "grad")]
    for x, clear in zip(batches(18), itertools.cycle(ways)):
        mse(net(x), x).backward()
        optimizer.step()
        for p in net.parameters():
            clear(p)
    return net


def sharpness_aware_under_a_scaler():
    net, amp = mlp(), scaler()
    optimizer = sgd(net)
    for x in batches():
        with half():
            amp.scale(mse(net(x), x)).backward()
        nudges = [0.01 * p.grad.sign() for p in net.parameters()]
        for sign in (1, -1):
            for p, nudge in zip(net.parameters(), nudges, strict=True):
                p.data.add_(nudge, alpha=sign)
            if sign == 1:
                optimizer.zero_grad()
                amp.scale(mse(net(x), x)).backward()
        amp.step(optimizer)
        amp.update()
        optimizer.zero_grad()
    return net


def scale_is_divided_out_by_hand():
    net, amp = mlp(), scaler()
    optimizer = sgd(net)
    for x in batches():
        optimizer.zero_grad()
        amp.scale(mse(net(x), x)).backward()
        torch._foreach_div_([p.grad for p in net.parameters()], amp.get_scale())
        clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
    return net


def frozen_teacher_under_one_autocast():
    teacher, student = _Trainable(mlp()), _Trainable(mlp())
    for x in batches(6):
        teacher.learn(mse(teacher(x), x))
    with torch.autocast("cpu", torch.bfloat16):
        for x in batches():
            goal = teacher(x).detach()
            with torch.autocast("cpu", enabled=False):
                student.learn(mse(student(x), goal))
    return teacher.networks, student.networks


def custom_optimizer_clips_and_clears_for_itself():
    class SignDescent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            parameters = self.param_groups[0]["params"]
            clip_grad_norm_(parameters, 0.1)
            for p in parameters:
                p -= 0.01 * p.grad.sign()
                p.grad.zero_()

    net = mlp()
    optimizer = SignDescent(net.parameters(), {})
    for x in batches():
        mse(net(x), x).backward()
        optimizer.step()
    return net


def two_optimizers_apply_one_gradient_in_turn():
    net = mlp()
    descent, decay = adam(net), sgd(net, lr=1e-3, weight_decay=0.1)
    for x in batches():
        descent.zero_grad()
        mse(net(x), x).backward()
        descent.step()
        decay.step()
    return net
