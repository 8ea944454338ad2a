"""bf16 and fp16 against plain AMP with a scaler for each optimizer."""

import warnings

import pytest
import torch
from torch.amp import GradScaler

import gradtight as gt
from tests.training.oracle import assert_near, assert_same, engine_of, parameters_of, plain_step, summed, updaters
from tests.training.zoo import Gan


def half(dtype=torch.float16):
    return torch.autocast("cpu", dtype)


def helpers(optimizer):
    """A scale that starts too high and grows fast, so that overflows come at the start and again later."""
    scheduler = torch.optim.lr_scheduler.ExponentialLR(getattr(optimizer, "inner", optimizer), 0.9)
    return {"scaler": GradScaler("cpu", init_scale=2.0**20, growth_interval=2), "scheduler": scheduler}


def plain_amp(gan, accumulate):
    sides = [(gan.opt_d, gan.d_loss, helpers(gan.opt_d)), (gan.opt_g, gan.g_loss, helpers(gan.opt_g))]
    stepped = []
    for step, batch in enumerate(gan.batches, 1):
        with half():
            fake = gan.generate(batch)
        for optimizer, loss, side in sides:
            scaler = side["scaler"]
            with half():
                value = summed(loss(batch, fake))
            scaler.scale(value / accumulate).backward(inputs=parameters_of(optimizer))
            if step % accumulate == 0:
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), 0.5)
                stepped.append(bool(norm.isfinite()))
                if stepped[-1]:
                    optimizer.step()
                    side["scheduler"].step()
                scaler.update()
                optimizer.zero_grad()
    return stepped, [side["scaler"].get_scale() for *_, side in sides]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("optimizer", ["AdamW", "fused Adam", "wrapper"])
@pytest.mark.parametrize("way", ["updater", "engine"])
def test_fp16_equals_plain_amp_through_overflows_clipping_and_schedulers(way, optimizer, accumulate):
    plain, gan = (Gan("weight norm", optimizer, batches=14 * accumulate) for _ in range(2))
    expected, scales = plain_amp(plain, accumulate)
    assert not expected[0] and not all(expected[12:]) and any(expected)
    d, g = (gt.Updater(each, accumulate=accumulate, clip_norm=0.5, **helpers(each)) for each in (gan.opt_d, gan.opt_g))
    engine, updates = engine_of(gan, d, g, precision="fp16"), []
    with warnings.catch_warnings(action="error", category=gt.GradtightWarning):
        for batch in gan.batches:
            if way == "engine":
                updates += engine.step(batch).values()
                continue
            with half():
                fake = gan.generate(batch)
            for updater, loss in ((d, gan.d_loss), (g, gan.g_loss)):
                with half():
                    value = loss(batch, fake)
                updates.append(updater.minimize(value))
    assert [update.stepped for update in updates if update.stepped or update.skipped] == expected
    assert [d.scaler.get_scale(), g.scaler.get_scale()] == scales
    assert_same(gan.state(), plain.state())


def test_an_engine_in_fp16_gives_each_updater_its_own_scaler():
    gan = Gan()
    engine_of(gan, *(pair := updaters(gan)), precision="fp16")
    assert len({updater.scaler for updater in pair} - {None}) == 2


def test_sharing_a_scaler_is_refused():
    with pytest.raises(gt.GradtightError, match="Updater 'g' was given the scaler that Updater 'd' drives"):
        updaters(Gan(), scaler=GradScaler("cpu"))
    assert [each.scaler for each in updaters(Gan(), scaler=GradScaler("cpu", enabled=False))] == [None, None]


def test_nan_under_a_scaler_is_reported_once_the_scale_cannot_be_the_cause():
    weight = torch.nn.Parameter(torch.zeros(()))
    updater = gt.Updater(torch.optim.SGD([weight]), scaler=GradScaler("cpu", init_scale=8), nonfinite="raise")
    assert all(updater.minimize(weight * torch.nan).skipped for _ in range(3))
    with pytest.raises(gt.GradtightError, match="non-finite"):
        updater.minimize(weight * torch.nan)


def test_grad_works_under_the_scale_and_returns_without_it():
    layer, x = torch.nn.Linear(1, 1), torch.ones(1, 1, requires_grad=True)
    updater = gt.Updater(torch.optim.SGD(layer.parameters()), scaler=GradScaler("cpu"))
    with half():
        tiny = layer(x).float().sum() * 1e-8
    assert torch.autograd.grad(tiny, x, retain_graph=True)[0] == 0
    assert updater.grad(tiny, x)[0].item() == pytest.approx(layer.weight.item() * 1e-8, rel=0.01, abs=0)


def bf16_loop(gan):
    for batch in gan.batches:
        with half(torch.bfloat16):
            fake = gan.generate(batch)
        for optimizer, loss in ((gan.opt_d, gan.d_loss), (gan.opt_g, gan.g_loss)):
            with half(torch.bfloat16):
                value = loss(batch, fake)
            plain_step(optimizer, value)
    return gan.state()


def test_bf16_equals_plain_autocast():
    gan = Gan()
    engine = engine_of(gan, *updaters(gan), precision="bf16")
    for batch in gan.batches:
        engine.step(batch)
    assert_same(gan.state(), bf16_loop(Gan()))


def test_autocast_round_the_whole_loop_sees_each_step():
    gan = Gan()
    d, g = updaters(gan)
    with half(torch.bfloat16):
        for batch in gan.batches:
            fake = gan.generate(batch)
            d.minimize(gan.d_loss(batch, fake))
            g.minimize(gan.g_loss(batch, fake))
    assert_near(gan.state(), bf16_loop(Gan()))


def test_a_phase_can_have_its_own_precision():
    gan, seen = Gan(), {}

    def noting(name):
        def loss(_, fake):
            seen[name] = fake.dtype, (score := gan.D(fake)).dtype
            return score.mean()

        return loss

    d, g = updaters(gan)
    phases = [gt.Phase("d", d, noting("d"), precision="32"), gt.Phase("g", g, noting("g"))]
    gt.Engine(phases, forward=gan.generate, precision="bf16").step(gan.batches[0])
    assert seen == {"d": (torch.float32, torch.float32), "g": (torch.bfloat16, torch.bfloat16)}
