"""Plain torch, to hold gradtight against."""

import torch

import gradtight as gt


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def summed(loss):
    return sum(loss.values()) if isinstance(loss, dict) else loss


def set_gradients(optimizer, loss, **options):
    parameters = parameters_of(optimizer)
    grads = torch.autograd.grad(summed(loss), parameters, allow_unused=True, **options)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = None if grad is None else grad.clone() if grad.is_sparse else grad.contiguous().clone()


def plain_step(optimizer, loss, clip_norm=None, **options):
    set_gradients(optimizer, loss, **options)
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), clip_norm)
    optimizer.step()


def plain_loop(gan, clip_norm=None):
    for module in (*gan.G.modules(), *gan.D.modules()):
        if hasattr(module, "reentrant"):
            module.reentrant = False  # autograd.grad cannot see into the other kind
    for batch in gan.batches:
        fake = gan.generate(batch)
        plain_step(gan.opt_d, gan.d_loss(batch, fake.detach()), clip_norm)
        plain_step(gan.opt_g, gan.g_loss(batch, fake), clip_norm)
    return gan.state()


def updaters(gan, **options):
    return gt.Updater(gan.opt_d, name="d", **options), gt.Updater(gan.opt_g, name="g", **options)


def updater_loop(gan, **options):
    d, g = updaters(gan, **options)
    for batch in gan.batches:
        fake = gan.generate(batch)
        d.minimize(gan.d_loss(batch, fake))
        g.minimize(gan.g_loss(batch, fake))
    return gan.state()


def engine_of(gan, d, g, **options):
    return gt.Engine([gt.Phase("d", d, gan.d_loss), gt.Phase("g", g, gan.g_loss)], forward=gan.generate, **options)


def engine_loop(gan, microbatches=1, **options):
    engine = engine_of(gan, *updaters(gan, **options), microbatches=microbatches)
    for batch in gan.batches:
        engine.step(batch)
    return gan.state()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    """Equal but for the order of sums."""
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)
