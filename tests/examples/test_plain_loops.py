"""Each example ends with the bits of its algorithm written as a plain torch loop."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam, AdamW

import gradtight as gt
from examples import cyclegan, encodec, sac, stylegan2, vits, vqgan, wgan_gp
from tests.training.runs import assert_same, seed

STEPS = 40


def backward(optimizer, loss):
    parameters = optimizer.param_groups[0]["params"]
    for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        parameter.grad = grad if parameter.grad is None else parameter.grad + grad


def step(optimizer, loss):
    backward(optimizer, loss)
    optimizer.step()
    optimizer.zero_grad()


def plain_wgan_gp(batches, G, D):
    opt_d, opt_g = (Adam(net.parameters(), 1e-3, betas=(0.5, 0.9)) for net in (D, G))
    for index, real in batches:
        fake = G(torch.randn_like(real))
        between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
        distance = D(fake.detach()).mean() - D(real).mean()
        step(opt_d, distance + 0.1 * (slope.norm(dim=1) - 1).square().mean())
        if index % 5 == 4:
            step(opt_g, -D(fake).mean())


def plain_vits(batches, G, D):
    opt_d, opt_g = AdamW(D.parameters(), 5e-3), AdamW(G.parameters(), 5e-3)
    for index, wave in batches:
        finish = step if index % 2 else backward
        made = G(wave)
        finish(opt_d, ((1 - D(wave)[0]).square().mean() + D(made["wave"].detach())[0].square().mean()) / 2)
        real_features = D(wave)[1].detach()
        score, features = D(made["wave"])
        loss = (1 - score).square().mean() + 2 * F.l1_loss(features, real_features)
        loss = loss + 45 * F.l1_loss(made["wave"], wave) + vits.divergence(made["mean"], made["log_std"])
        finish(opt_g, loss / 2)


def plain_cyclegan(batches, to_a, to_b, judge_a, judge_b):
    opt_g = Adam([*to_a.parameters(), *to_b.parameters()], 2e-3)
    opt_d = Adam([*judge_a.parameters(), *judge_b.parameters()], 2e-3)
    miss, pools = cyclegan.miss, ([], [])
    for _, (a, b) in batches:
        fake_a, fake_b = to_a(b), to_b(a)
        fooling = miss(judge_a(fake_a), 1) + miss(judge_b(fake_b), 1)
        step(opt_g, fooling + 10 * (F.l1_loss(to_a(fake_b), a) + F.l1_loss(to_b(fake_a), b)))
        old_a, old_b = map(cyclegan.pooled, pools, (fake_a, fake_b))
        loss_a = miss(judge_a(a), 1) + miss(judge_a(old_a), 0)
        step(opt_d, loss_a + (miss(judge_b(b), 1) + miss(judge_b(old_b), 0)))


def plain_vqgan(batches, G, D, d_start):
    opt_g, opt_d = Adam(G.parameters(), 3e-3), Adam(D.parameters(), 3e-3)
    for index, images in batches:
        rebuilt, commitment = G(images)
        error = F.l1_loss(rebuilt, images)
        if index < d_start:
            step(opt_g, error + commitment)
            continue
        fooling = -D(rebuilt).mean()
        pulls = [torch.autograd.grad(loss, G.decoder.weight, retain_graph=True)[0].norm() for loss in (error, fooling)]
        step(opt_g, error + commitment + 0.1 * pulls[0] / (pulls[1] + 1e-4) * fooling)
        step(opt_d, F.relu(1 - D(images)).mean() + F.relu(1 + D(G(images)[0].detach())).mean())


def plain_stylegan2(batches, G, D):
    opt_g, opt_d, mean_length = stylegan2.lazy_adam(G, 4), stylegan2.lazy_adam(D, 16), torch.zeros(())
    for index, real in batches:
        step(opt_g, F.softplus(-D(G(real)[0])).mean())
        if index % 4 == 0:
            fake, styles = G(real)
            (slope,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum(), styles, create_graph=True)
            lengths = slope.norm(dim=1)
            mean_length = mean_length.lerp(lengths.detach().mean(), 0.01)
            step(opt_g, 0.4 * (lengths - mean_length).square().mean())
        step(opt_d, F.softplus(D(G(real)[0].detach())).mean() + F.softplus(-D(real)).mean())
        if index % 16 == 0:
            (slope,) = torch.autograd.grad(D(real.requires_grad_()).sum(), real, create_graph=True)
            step(opt_d, 8 * slope.square().sum(1).mean())


def plain_sac(batches, actor, critics, log_alpha):
    opt_q, opt_pi, opt_alpha = (Adam(p, 3e-3) for p in (critics.parameters(), actor.parameters(), [log_alpha]))
    targets = copy.deepcopy(critics)
    for _, (state, action, reward, after) in batches:
        chosen, log_prob = actor(state)
        alpha = log_alpha.detach().exp()
        next_action, next_log_prob = actor(after)
        goal = (reward + 0.9 * (torch.min(*targets(after, next_action)) - alpha * next_log_prob)).detach()
        first, second = critics(state, action)
        step(opt_q, F.mse_loss(first, goal) + F.mse_loss(second, goal))
        step(opt_pi, (alpha * log_prob - torch.min(*critics(state, chosen))).mean())
        step(opt_alpha, -(log_alpha * (log_prob.detach() - 1)).mean())
        for target, parameter in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.lerp_(parameter.data, 0.02)


def plain_encodec(batches, encoder, decoder, D, balancer):
    opt_d, opt_g = Adam(D.parameters(), 3e-3), Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for _, real in batches:
        codes, commitment = encodec.quantise(encoder(real))
        fake = decoder(codes)
        step(opt_d, F.relu(1 - D(real)).mean() + F.relu(1 + D(fake.detach())).mean())
        slopes = [torch.autograd.grad(loss, fake)[0] for loss in encodec.distances(real, fake, D).values()]
        torch.autograd.backward([commitment, fake], [None, balancer(slopes)])
        nn.utils.clip_grad_norm_(encoder.parameters(), 0.2)
        nn.utils.clip_grad_norm_(decoder.parameters(), 0.5)
        opt_g.step()
        opt_g.zero_grad()


CASES = [
    (encodec, plain_encodec, {}),
    (wgan_gp, plain_wgan_gp, {}),
    (vits, plain_vits, {}),
    (cyclegan, plain_cyclegan, {}),
    (vqgan, plain_vqgan, {"d_start": 7}),
    (stylegan2, plain_stylegan2, {}),
    (sac, plain_sac, {}),
]


def start(example):
    seed(0)
    networks = example.networks()
    return networks, sac.experience(networks["actor"]) if example is sac else example.data()


def weights(networks):
    return [each.state_dict() if isinstance(each, nn.Module) else each for each in networks.values()]


@pytest.mark.filterwarnings("error::gradtight.errors.GradtightWarning")
@pytest.mark.parametrize(("example", "plain", "options"), CASES, ids=[case[0].__name__ for case in CASES])
def test_an_example_equals_its_plain_loop(example, plain, options):
    expected, loader = start(example)
    plain(
        zip(range(STEPS), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False), **expected, **options
    )
    actual, loader = start(example)
    example.engine(**actual, **options).fit(loader, steps=STEPS, progress=False)
    assert_same(weights(actual), weights(expected))


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"microbatches": 2}], ids=str)
def test_the_balancer_keeps_its_scale_and_resumes(options, tmp_path):
    def train(steps, out=None, **options):
        networks, loader = start(encodec)
        made = encodec.engine(**networks)
        engine = gt.Engine(made.phases, forward=made.forward, modules=networks, **options)
        return engine.fit(loader, steps=steps, out=out, log_every=1, progress=False), weights(networks)

    first = 7 if "precision" in options else 1  # by then the loss scale has come down
    norm = train(first, tmp_path, **options)[0]["g/grad_norm"]
    assert norm == pytest.approx(train(1)[0]["g/grad_norm"], rel=0.3)
    assert_same(train(10, tmp_path, **options), train(10, **options))


@pytest.mark.parametrize("example", [case[0] for case in CASES], ids=lambda example: example.__name__)
def test_an_example_runs(example, capsys):
    example.main(steps=6)
    said = capsys.readouterr().out
    assert said.endswith(".\n") and "nan" not in said
