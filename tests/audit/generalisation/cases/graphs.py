"""Where gradient does not arrive: unreached, dead-term, unowned, stale-graph and non-finite."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.audit.generalisation.kit import adam, batches, gan, labels, mlp, mse, noise, sgd


def features_pass_through_numpy(fault):
    encoder, head = mlp(), mlp()
    optimizer = adam(encoder, head)
    for x in batches():
        h = encoder(x)
        h = torch.from_numpy(h.detach().numpy().clip(-1, 1)) if fault else h.clamp(-1, 1)  # expect: unreached
        optimizer.zero_grad()
        mse(head(h), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return encoder, head


def quantiser_lacks_straight_through(fault):
    encoder, codes, decoder = mlp(), nn.Embedding(6, 4), mlp()
    optimizer = adam(encoder, codes, decoder)
    for x in batches():
        z = encoder(x)
        q = codes(torch.cdist(z, codes.weight).argmin(1))  # expect: unreached
        output = decoder(q if fault else z + (q - z).detach())
        optimizer.zero_grad()
        (mse(output, x) + mse(q, z.detach())).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return encoder, codes, decoder


def actor_samples_without_reparameterising(fault):
    actor, critic = mlp(), mlp(4, 1)
    opt_actor, opt_critic = adam(actor), adam(critic)
    for x in batches():
        opt_critic.zero_grad()
        mse(critic(x), x[:, :1]).backward()
        opt_critic.step()
        policy = torch.distributions.Normal(actor(x), 0.1)
        action = policy.sample() if fault else policy.rsample()  # expect: unreached
        opt_actor.zero_grad()
        (-critic(action).mean()).backward()  # expect: unreached
        opt_actor.step()  # expect: unreached
    return actor, critic


def reentrant_checkpoint_on_plain_input(fault):
    stem, head = mlp(), mlp()
    optimizer = adam(stem, head)
    for x in batches():
        h = checkpoint(stem, x, use_reentrant=fault)  # expect: unreached
        optimizer.zero_grad()
        mse(head(h), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return stem, head


def loss_is_rewrapped(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        loss = mse(net(x), x)
        if fault:
            loss = torch.tensor(loss.item(), requires_grad=True)  # expect: unreached
        optimizer.zero_grad()
        loss.backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return net


def discriminator_is_never_unfrozen(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        D.requires_grad_(False)  # expect: unreached
        opt_g.zero_grad()
        mse(D(G(x)), 1).backward()
        opt_g.step()
        (G if fault else D).requires_grad_(True)  # expect: unreached
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(G(x)), 0)).backward()  # expect: unreached
        opt_d.step()  # expect: unreached
    return G, D


def layer_output_is_dropped(fault):
    first, norm, last = mlp(), nn.LayerNorm(4), mlp()
    optimizer = adam(first, norm, last)
    for x in batches():
        h = first(x)
        normed = norm(h)  # expect: unreached
        optimizer.zero_grad()
        mse(last(h if fault else normed), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return first, norm, last


def rounding_gives_only_zeros(fault):
    encoder, decoder = mlp(), mlp()
    optimizer = adam(encoder, decoder)
    for x in batches():
        z = 4 * encoder(x)
        z = z.round() if fault else z + (z.round() - z).detach()  # expect: unreached
        optimizer.zero_grad()
        mse(decoder(z), x).backward()  # expect: unreached
        optimizer.step()  # expect: unreached
    return encoder, decoder


def divergence_added_as_a_number(fault):
    encoder, decoder = mlp(), mlp()
    optimizer = adam(encoder, decoder)
    for x in batches():
        z = encoder(x)
        divergence = z.square().mean()
        loss = mse(decoder(z + noise()), x) + 0.1 * (divergence.item() if fault else divergence)  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return encoder, decoder


def penalty_reads_dot_data(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        penalty = sum((p.data if fault else p).abs().sum() for p in net.parameters())  # expect: dead-term
        loss = mse(net(x), x) + 0.01 * penalty  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return net


def consolidation_reads_the_state_dict(fault):
    net = mlp()
    anchor, optimizer = copy.deepcopy(net.state_dict()), sgd(net)
    for x in batches():
        current = net.state_dict() if fault else dict(net.named_parameters())  # expect: dead-term
        loss = mse(net(x), x)
        for name, weight in current.items():
            loss += (weight - anchor[name]).square().sum()  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return net


def dice_on_hard_predictions(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        logits, target = net(x), (x > 0).float()
        mask = (logits.sigmoid() > 0.5).float() if fault else logits.sigmoid()  # expect: dead-term
        dice = 1 - 2 * (mask * target).sum() / (mask.sum() + target.sum())  # expect: dead-term
        loss = F.binary_cross_entropy_with_logits(logits, target) + dice  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return net


def perceptual_loss_under_no_grad(fault):
    net, judge = mlp(), mlp().requires_grad_(False)
    optimizer = adam(net)
    for x in batches():
        output = net(x)
        with torch.set_grad_enabled(not fault):  # expect: dead-term
            features = judge(output)  # expect: dead-term
        terms = {"pixel": mse(output, x), "perceptual": mse(features, judge(x))}  # expect: dead-term
        optimizer.zero_grad()
        sum(terms.values()).backward()  # expect: dead-term
        optimizer.step()
    return net


def terms_gathered_by_torch_tensor(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        output = net(x)
        parts = [column.var() for column in output.T]
        spread = torch.tensor(parts) if fault else torch.stack(parts)  # expect: dead-term
        loss = mse(output, x) + spread.mean()  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return net


def lazy_r1_without_create_graph(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for i, x in enumerate(batches(24)):
        score = D(x.requires_grad_())
        loss = mse(score, 1) + mse(D(G(noise()).detach()), 0)
        if i % 8 == 7:
            slope = torch.autograd.grad(score.sum(), x, retain_graph=True, create_graph=not fault)  # expect: dead-term
            loss = loss + 5 * slope[0].square().sum(1).mean()  # expect: dead-term
        opt_d.zero_grad()
        loss.backward()  # expect: dead-term
        opt_d.step()
        opt_g.zero_grad()
        mse(D(G(noise())), 1).backward()
        opt_g.step()
    return G, D


def distillation_detaches_the_student(fault):
    student, teacher = mlp(), mlp().requires_grad_(False)
    optimizer = adam(student)
    for x in batches():
        logits = student(x)
        guess = (logits.detach() if fault else logits).log_softmax(1)  # expect: dead-term
        soft = F.kl_div(guess, teacher(x).softmax(1), reduction="batchmean")  # expect: dead-term
        loss = 0.5 * F.cross_entropy(logits, labels(x)) + 0.5 * soft  # expect: dead-term
        optimizer.zero_grad()
        loss.backward()  # expect: dead-term
        optimizer.step()
    return student


def projection_head_left_out(fault):
    encoder, projector = mlp(), mlp()  # expect: unowned
    optimizer = adam(encoder) if fault else adam(encoder, projector)  # expect: unowned
    for x in batches():
        encoder.zero_grad()
        projector.zero_grad()
        mse(projector(encoder(x)), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return encoder, projector


def unfrozen_but_never_added(fault):
    net = mlp()
    net[0].requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)  # expect: unowned
    for i, x in enumerate(batches(16)):
        if i == 6:
            net[0].requires_grad_(True)  # expect: unowned
            if not fault:
                optimizer.add_param_group({"params": net[0].parameters()})
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return net


def decay_groups_drop_the_biases(fault):
    net = mlp()
    matrices = [p for p in net.parameters() if p.ndim == 2]
    others = [p for p in net.parameters() if p.ndim == (0 if fault else 1)]  # expect: unowned
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}])  # expect: unowned
    for x in batches():
        mse(net(x), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
        optimizer.zero_grad()
    return net


def model_is_copied_after_the_optimizer(fault):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())  # expect: unowned|unreached
    if fault:
        net = copy.deepcopy(net)  # expect: unowned|unreached
    for x in batches():
        optimizer.zero_grad()
        mse(net(x), x).backward()  # expect: unowned|unreached
        optimizer.step()  # expect: unowned|unreached
    return net


def both_optimizers_hold_the_discriminator(fault):
    G, D = gan()
    opt_g = torch.optim.Adam((D if fault else G).parameters())  # expect: unowned|leak
    opt_d = torch.optim.Adam(D.parameters())
    for x in batches():
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(D(G(noise()).detach()), 0)).backward()
        opt_d.step()
        opt_g.zero_grad()
        mse(D(G(noise())), 1).backward()  # expect: unowned|leak
        opt_g.step()  # expect: unowned|leak
    return G, D


def prompt_is_not_optimized(fault):
    net, prompt = mlp(), nn.Parameter(torch.zeros(4))  # expect: unowned
    optimizer = torch.optim.Adam([*net.parameters(), *([] if fault else [prompt])])  # expect: unowned
    for x in batches():
        optimizer.zero_grad()
        mse(net(x + prompt), x).backward()  # expect: unowned
        optimizer.step()  # expect: unowned
    return net, prompt


def weights_clamped_through_data_before_backward(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D, lr=0.1)
    for x in batches():
        opt_d.zero_grad()
        (D(G(x).detach()).mean() - D(x).mean()).backward()
        opt_d.step()
        opt_g.zero_grad()
        loss = -D(G(x)).mean()  # expect: stale-graph
        if not fault:
            loss.backward()
        for p in D.parameters():
            p.data.clamp_(-0.1, 0.1)  # expect: stale-graph
        if fault:
            loss.backward()  # expect: stale-graph
        opt_g.step()
    return G, D


def score_reused_after_the_step(fault):
    G, D = gan()
    opt_g, opt_d = adam(G), adam(D)
    for x in batches():
        fake = G(x)
        score = D(fake)  # expect: stale-graph
        opt_d.zero_grad()
        (mse(D(x), 1) + mse(score, 0)).backward(retain_graph=True)
        opt_d.step()  # expect: stale-graph
        opt_g.zero_grad()
        mse(score if fault else D(fake), 1).backward()  # expect: stale-graph
        opt_g.step()
    return G, D


def hidden_state_kept_across_fused_steps(fault):
    cell, h = nn.GRUCell(4, 4), torch.zeros(8, 4)
    optimizer = adam(cell, fused=True)
    for x in batches():
        h = cell(x, h if fault else h.detach())  # expect: stale-graph
        optimizer.zero_grad()
        mse(h, x).backward(retain_graph=True)  # expect: stale-graph
        optimizer.step()  # expect: stale-graph
    return cell


def distance_to_itself(fault):
    net = mlp()
    optimizer = adam(net)
    for x in batches():
        z = net(x)
        squares = (z[:, None] - z[None]).square().sum(2)
        distances = (squares if fault else squares + 1e-6).sqrt()  # expect: non-finite
        optimizer.zero_grad()
        distances.mean().backward()  # expect: non-finite
        optimizer.step()  # expect: non-finite
    return net


def one_late_batch_is_all_padding(fault):
    net = mlp()
    optimizer = adam(net)
    for i, x in enumerate(batches(70)):
        mask = torch.full((8, 1), float(i != 53))
        loss = ((net(x) - x).square() * mask).sum() / mask.sum().clamp(min=0 if fault else 1)  # expect: non-finite
        optimizer.zero_grad()
        loss.backward()  # expect: non-finite
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()  # expect: non-finite
    return net


def where_hides_a_bad_branch(fault):
    net = mlp()
    optimizer = sgd(net)
    for x in batches():
        y = net(x)
        y = torch.where(y > 0, (y if fault else y.clamp(min=1e-3)) ** 0.5, y)  # expect: non-finite
        optimizer.zero_grad()
        mse(y, x).backward()  # expect: non-finite
        optimizer.step()  # expect: non-finite
    return net


def losses_of_the_samples_are_rewrapped(fault):
    model = mlp()
    optimizer = sgd(model)
    for x in batches():
        y = model(x)
        each = [(a - b).abs().mean() for a, b in zip(y, x, strict=True)]
        boxes = torch.tensor(each, requires_grad=True) if fault else torch.stack(each)  # expect: dead-term
        optimizer.zero_grad()
        (F.cross_entropy(y, labels(x)) + boxes.mean()).backward()
        optimizer.step()
    return model


def output_and_target_both_pass_through_numpy(fault):
    def flipped(signal):
        return torch.from_numpy(signal.detach().numpy()[::-1].copy()) if fault else signal.flip(0)  # expect: dead-term

    model = mlp()
    optimizer = sgd(model)
    for _ in range(8):
        y, target = model(noise()), noise()
        spectral = F.l1_loss(flipped(y), flipped(target))
        optimizer.zero_grad()
        (F.mse_loss(y, target) + 45 * spectral).backward()
        optimizer.step()
    return model


def penalty_reads_the_gradient_of_the_input(fault):
    critic = mlp(4, 1)
    optimizer = adam(critic)
    for x in batches():
        score = critic(x := x.clone().requires_grad_())
        score.sum().backward(inputs=[x], retain_graph=True, create_graph=not fault)
        penalty = x.grad.square().mean()  # expect: dead-term
        optimizer.zero_grad()
        (score.mean() + 5 * penalty).backward()
        optimizer.step()
    return critic
