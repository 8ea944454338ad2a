"""What must hold for every network of the zoo, with every optimizer."""

import io

import pytest
import torch

import gradtight as gt
from tests.training.oracle import (
    assert_near,
    assert_same,
    engine_loop,
    engine_of,
    parameters_of,
    plain_loop,
    plain_step,
    set_gradients,
    summed,
    updater_loop,
    updaters,
)
from tests.training.zoo import OPTIMIZERS, ZOO, Gan

PAIRS = [(kind, optimizer) for kind in ZOO for optimizer in OPTIMIZERS if kind != "sparse" or optimizer == "SGD"]
VISIBLE = [kind for kind in ZOO if "reentrant" not in kind]
DETERMINISTIC = ["plain", "weight norm", "spectral norm", "tied", "unused outputs", "sparse", "compiled"]


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize(("kind", "optimizer"), PAIRS)
def test_ordered_play_equals_the_plain_loop(kind, optimizer, loop):
    assert_same(loop(Gan(kind, optimizer)), plain_loop(Gan(kind, optimizer)))


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize("kind", [kind for kind in ZOO if kind != "sparse"])
def test_clipping_equals_torchs(kind, loop):
    assert_same(loop(Gan(kind), clip_norm=0.1), plain_loop(Gan(kind), clip_norm=0.1))


@pytest.mark.parametrize("kind", ZOO)
def test_nothing_done_to_grad_matters(kind):
    expected = updater_loop(Gan(kind), accumulate=2)
    gan = Gan(kind)
    d, g = updaters(gan, accumulate=2)

    def meddle():
        for parameter in (*gan.G.parameters(), *gan.D.parameters()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.fill_(torch.nan)

    for batch in gan.batches:
        fake = gan.generate(batch)
        meddle()
        d.minimize(gan.d_loss(batch, fake))
        gan.D.zero_grad()
        meddle()
        g.minimize(gan.g_loss(batch, fake))
    assert_same(gan.state(), expected)


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize("kind", ZOO)
def test_no_gradient_is_left_behind(kind, loop):
    loop(gan := Gan(kind))
    assert all(p.grad is None and p.requires_grad for p in (*gan.G.parameters(), *gan.D.parameters()))


@pytest.mark.parametrize("kind", [kind for kind in VISIBLE if kind != "compiled"])
def test_simultaneous_play_takes_both_gradients_before_either_step(kind):
    plain = Gan(kind)
    for batch in plain.batches:
        fake = plain.generate(batch)
        d_loss, g_loss = plain.d_loss(batch, fake), plain.g_loss(batch, fake)
        set_gradients(plain.opt_d, d_loss, retain_graph=True)
        plain_step(plain.opt_g, g_loss)
        plain.opt_d.step()
    gan = Gan(kind)
    d, g = updaters(gan)
    for batch in gan.batches:
        fake = gan.generate(batch)
        assert gt.minimize({d: gan.d_loss(batch, fake), g: gan.g_loss(batch, fake)})[g].stepped
    assert_same(gan.state(), plain.state())


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize("kind", VISIBLE)
def test_accumulation_equals_the_plain_loop(kind, loop):
    plain = Gan(kind, batches=6)
    for step, batch in enumerate(plain.batches, 1):
        fake = plain.generate(batch)
        for optimizer, loss in ((plain.opt_d, plain.d_loss), (plain.opt_g, plain.g_loss)):
            (summed(loss(batch, fake)) / 3).backward(inputs=parameters_of(optimizer))
            if step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert_same(loop(Gan(kind, batches=6), accumulate=3), plain.state())


@pytest.mark.parametrize("parts", [2, 3, 20])
@pytest.mark.parametrize("kind", DETERMINISTIC[:-1])
def test_microbatches_give_the_update_of_the_whole_batch(kind, parts):
    assert_near(engine_loop(Gan(kind), microbatches=parts), plain_loop(Gan(kind)))


@pytest.mark.parametrize("stop", [1, 2, 4])
@pytest.mark.parametrize("kind", DETERMINISTIC)
def test_a_saved_window_goes_on_as_if_unbroken(kind, stop):
    expected = updater_loop(Gan(kind, batches=6), accumulate=3)
    first, second = Gan(kind, batches=6), Gan(kind, batches=6)
    engine = engine_of(first, *updaters(first, accumulate=3))
    for batch in first.batches[:stop]:
        engine.step(batch)
    torch.save([each.state_dict() for each in (first.G, first.D, *engine.updaters.values())], file := io.BytesIO())
    engine = engine_of(second, *updaters(second, accumulate=3))
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each, state in zip((second.G, second.D, *engine.updaters.values()), states, strict=True):
        each.load_state_dict(state)
    for batch in second.batches[stop:]:
        engine.step(batch)
    assert_same(second.state(), expected)


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
@pytest.mark.parametrize("kind", ["plain", "weight norm", "reentrant checkpoint"])
def test_a_parameter_in_two_optimizers_gets_each_ones_own_gradient(kind, loop):
    def sharing():
        gan = Gan(kind, "AdamW")
        gain = torch.nn.Parameter(torch.ones(()))
        gan.D.register_parameter("gain", gain)
        gan.D.register_forward_hook(lambda _, __, output: output * gain)
        for optimizer in (gan.opt_d, gan.opt_g):
            optimizer.add_param_group({"params": [gain]})
        return gan

    assert_same(loop(sharing()), plain_loop(sharing()))


@pytest.mark.parametrize("kind", ["plain", "weight norm", "tied", "unused outputs", "checkpoint"])
def test_lbfgs_in_an_engine_equals_its_plain_closure(kind):
    def with_lbfgs():
        gan = Gan(kind, batches=2)
        gan.G.eval()
        gan.opt_g, gan.opt_d = (
            torch.optim.LBFGS(each.parameters(), max_iter=3, line_search_fn="strong_wolfe") for each in (gan.G, gan.D)
        )
        return gan

    def step(optimizer, compute):
        def closure():
            set_gradients(optimizer, loss := summed(compute()))
            return loss.detach()

        optimizer.step(closure)

    plain = with_lbfgs()
    for batch in plain.batches:
        fake = plain.generate(batch).detach()
        step(plain.opt_d, lambda: plain.d_loss(batch, fake))  # noqa: B023
        step(plain.opt_g, lambda: plain.g_loss(batch, plain.generate(batch)))  # noqa: B023
    assert_same(engine_loop(with_lbfgs()), plain.state())
