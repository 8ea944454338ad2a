import random
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.oracle import assert_near, assert_same, engine_of, plain_step, summed, updaters
from tests.training.zoo import WIDTH, Gan


def run(gan, phases, forward=None, **options):
    """Returns how often the forward ran for each batch."""
    calls = []

    def counted(batch):
        calls.append(batch)
        return (forward or gan.generate)(batch)

    engine = gt.Engine(phases, forward=counted, **options)
    for batch in gan.batches:
        engine.step(batch)
    return len(calls) / len(gan.batches)


def test_phases_run_in_order_on_their_steps():
    gan = Gan(batches=6)
    d, g = updaters(gan)
    engine = gt.Engine(
        [
            gt.Phase("d", d, gan.d_loss),
            gt.Phase("lazy", d, gan.d_loss, every=3, start=1),
            gt.Phase("never", d, lambda *_: None),
            gt.Phase("g", g, gan.g_loss, when=lambda step: step % 2 == 0),
        ],
        forward=gan.generate,
    )
    ran = [" ".join(engine.step(batch)) for batch in gan.batches]
    assert ran == ["d g", "d lazy", "d g", "d", "d lazy g", "d"]
    assert engine.step_count == 6


def test_without_a_forward_a_loss_takes_the_batch_alone():
    plain, gan = Gan(), Gan()
    engine = gt.Engine([gt.Phase("g", updaters(gan)[1], lambda batch: gan.g_loss(batch, gan.generate(batch)))])
    for batch in gan.batches:
        engine.step(batch)
        plain_step(plain.opt_g, plain.g_loss(batch, plain.generate(batch)))
    assert_same(gan.state(), plain.state())


@pytest.mark.parametrize("kind", ["dropout", "batch norm", "reentrant checkpoint", "compiled"])
def test_a_shared_phase_sees_the_first_values_after_the_generator_has_stepped(kind):
    plain = Gan(kind.replace("reentrant ", ""))
    for batch in plain.batches:
        fake = plain.generate(batch)
        plain_step(plain.opt_g, plain.g_loss(batch, fake))
        plain_step(plain.opt_d, plain.d_loss(batch, fake.detach()))
    d, g = updaters(gan := Gan(kind))
    assert run(gan, [gt.Phase("g", g, gan.g_loss), gt.Phase("d", d, gan.d_loss)]) == 1
    assert_same(gan.state(), plain.state())


def test_a_fresh_phase_runs_the_forward_anew():
    plain = Gan("dropout")
    for batch in plain.batches:
        plain_step(plain.opt_g, plain.g_loss(batch, plain.generate(batch)))
        plain_step(plain.opt_d, plain.d_loss(batch, plain.generate(batch).detach()))
    d, g = updaters(gan := Gan("dropout"))
    assert run(gan, [gt.Phase("g", g, gan.g_loss), gt.Phase("d", d, gan.d_loss, forward="fresh")]) == 2
    assert_same(gan.state(), plain.state())


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("kind", ["plain", "weight norm", "spectral norm"])
@pytest.mark.parametrize("first", ["inner", "outer"])
def test_the_forward_runs_again_only_if_gradient_must_pass_through_changed_weights(first, kind, microbatches):
    """In outer(inner(x)) the inner network's gradient passes through the outer one, but not the reverse."""

    def setting():
        gan = Gan(kind, size=WIDTH)
        order = [gan.opt_g, gan.opt_d] if first == "inner" else [gan.opt_d, gan.opt_g]
        return gan, order, lambda batch: gan.D(gan.generate(batch))

    plain, order, forward = setting()
    for batch in plain.batches:
        output = forward(batch)
        plain_step(order[0], output.square().mean(), retain_graph=True)
        plain_step(order[1], (output if first == "inner" else forward(batch)).square().mean())
    gan, order, forward = setting()
    phases = [gt.Phase(str(i), gt.Updater(each), lambda _, out: out.square().mean()) for i, each in enumerate(order)]
    calls = run(gan, phases, forward, microbatches=microbatches)
    assert calls == (4 if microbatches > 1 else 1 if first == "inner" else 2)
    assert_near(gan.state(), plain.state())


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_replayed_forward_draws_the_same_numbers_and_leaves_the_streams_alone(microbatches):
    gan, own, seen = Gan(batches=1), torch.Generator(), {"first": [], "second": []}

    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random(), torch.rand((), generator=own).item()

    def noting(name):
        def loss(_, outputs):
            seen[name].append((outputs[1], draw()))
            return outputs[0].sum()

        return loss

    g = updaters(gan)[1]
    phases = [gt.Phase(name, g, noting(name)) for name in seen]
    run(gan, phases, lambda batch: (gan.generate(batch), draw()), microbatches=microbatches, state={"own": own})
    assert [forward for forward, _ in seen["first"]] == [forward for forward, _ in seen["second"]]
    fresh = [forward for forward, _ in seen["first"]] + [loss for name in seen for _, loss in seen[name]]
    assert len({number for numbers in fresh for number in numbers}) == 4 * 3 * microbatches


def test_outputs_may_be_nested_and_a_cut_one_takes_a_penalty():
    Pair = namedtuple("Pair", "fake label")

    @dataclass(frozen=True)
    class Outputs:
        pairs: list

    def penalty(gan, fake):
        (slope,) = torch.autograd.grad(gan.D(fake).sum(), fake, create_graph=True)
        return slope.square().mean()

    def d_loss(_, outputs):
        fake, label = outputs["all"].pairs[0]
        assert fake.grad_fn is None and not label.requires_grad
        return penalty(gan, fake)

    plain, gan = Gan(), Gan()
    for batch in plain.batches:
        plain_step(plain.opt_d, penalty(plain, plain.generate(batch)))
    phases = [gt.Phase("d", updaters(gan)[0], d_loss)]
    run(gan, phases, lambda batch: {"all": Outputs([Pair(gan.generate(batch), torch.ones(1))])})
    assert_same(gan.state(), plain.state())


def test_requires_grad_is_left_as_the_user_set_it_after_an_exception_too():
    gan = Gan()
    gan.D[0].bias.requires_grad = False
    gan.g_loss = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine_of(gan, *updaters(gan)).step(gan.batches[0])
    assert [each.requires_grad for each in gan.D.parameters()] == [True, False, True, True]


def test_callbacks_fire_in_order_and_see_the_gradient():
    gan, events = Gan(), []

    def noting(name):
        def method(_, engine, subject, *rest):
            if isinstance(subject, gt.Phase):
                assert all(each.grad is not None for each in subject.updater.parameters())
            events.append(f"{subject.name} {name}" if isinstance(subject, gt.Phase) else name)

        return method

    names = ["batch_start", "after_backward", "before_step", "after_step", "before_clear", "batch_end"]
    callback = type("Noting", (gt.Callback,), {name: noting(name) for name in names})()
    engine = engine_of(gan, gt.Updater(gan.opt_d), gt.Updater(gan.opt_g, accumulate=2), callbacks=[callback])
    engine.step(gan.batches[0])
    assert events == ["batch_start", *(f"d {name}" for name in names[1:-1]), "g after_backward", "batch_end"]
    events.clear()
    with pytest.warns(gt.GradtightWarning):
        engine.step({name: value * torch.nan for name, value in gan.batches[0].items()})
    assert events[1:-1] == ["d after_backward", "d before_clear", "g after_backward", "g before_clear"]


def test_a_batch_scheduler_moves_once_a_batch_however_many_phases_run():
    gan = Gan()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(gan.opt_d, 0.5)
    d = gt.Updater(gan.opt_d, scheduler=scheduler, scheduler_interval="batch")
    run(gan, [gt.Phase("one", d, gan.d_loss, every=2), gt.Phase("two", d, gan.d_loss, every=2)])
    assert scheduler.last_epoch == len(gan.batches)


def test_each_phase_has_a_label_in_the_profiler():
    gan = Gan()
    with torch.profiler.profile() as profile:
        engine_of(gan, *updaters(gan)).step(gan.batches[0])
    assert {"gradtight::d", "gradtight::g"} <= {event.name for event in profile.events()}


def test_a_loss_that_differentiates_by_another_updaters_weights_is_told_why_it_cannot():
    gan = Gan()
    gan.g_loss = lambda batch, fake: torch.autograd.grad(summed(gan.d_loss(batch, fake)), gan.D[0].weight)[0].sum()
    with pytest.raises(RuntimeError, match="are frozen while"):
        engine_of(gan, *updaters(gan)).step(gan.batches[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d, loss: gt.Engine([]), "one or more"),
        (lambda d, loss: gt.Engine([gt.Phase("a", d, loss)], precision=16), "precision is 16"),
        (lambda d, loss: gt.Engine([gt.Phase("a", d, loss)] * 2), "which accumulates"),
        (lambda d, loss: gt.Phase("a", d, loss, every=0), "every is 0"),
        (lambda d, loss: gt.Phase("a", d, loss, forward="new"), "'shared', 'fresh'"),
        (lambda d, loss: gt.Phase("a", d.optimizer, loss), r"gt\.Updater\(optimizer\)"),
        (lambda d, loss: gt.Engine([gt.Phase("a", gt.Updater(d.optimizer), loss)] * 2), "2 phases are called 'a'"),
    ],
)
def test_a_wrong_schedule_is_refused(make, message):
    with pytest.raises(gt.GradtightError, match=message):
        make(gt.Updater(torch.optim.SGD(nn.Linear(1, 1).parameters()), accumulate=2), lambda batch: batch)


def test_a_skipped_phase_leaves_the_graph_to_the_next():
    _, g = updaters(gan := Gan())
    assert run(gan, [gt.Phase("none", g, lambda *_: None), gt.Phase("g", g, gan.g_loss)]) == 1


def test_outputs_in_an_ordinary_class_and_views_of_parameters_keep_their_first_values():
    class Outputs:
        def __init__(self, image):
            self.image = image

    image, seen = nn.Parameter(torch.ones(2)), []
    phases = [
        gt.Phase("first", gt.Updater(torch.optim.SGD([image], lr=1)), lambda _, outputs: outputs.image.sum()),
        gt.Phase("second", updaters(Gan())[0], lambda _, outputs: seen.append(outputs.image.tolist())),
    ]
    gt.Engine(phases, forward=lambda _: Outputs(image.view(1, 2))).step(None)
    assert (image.tolist(), seen) == ([0, 0], [[[1, 1]]])


def test_lazy_modules_train():
    layer = nn.LazyLinear(1)
    engine = gt.Engine([gt.Phase("p", gt.Updater(torch.optim.SGD(layer.parameters())), lambda x: layer(x).sum())])
    assert engine.step(torch.ones(2, 3))["p"].stepped


@pytest.mark.parametrize("event", ["after_backward", "before_step"])
def test_an_interrupted_step_leaves_nothing_behind(event):
    def interrupt(*_):
        raise KeyboardInterrupt

    states = []
    for is_interrupted in (False, True):
        gan = Gan()
        pair = [gt.Updater(each, scaler=torch.amp.GradScaler("cpu", 64)) for each in (gan.opt_d, gan.opt_g)]
        engine = engine_of(gan, *pair, precision="fp16")
        if is_interrupted:
            engine.callbacks.append(type("Interrupting", (gt.Callback,), {event: interrupt})())
            with pytest.raises(KeyboardInterrupt):
                engine.step(gan.batches[1])
            engine.callbacks.clear()
        engine.step(gan.batches[0])
        states.append(gan.state())
    assert_same(*states)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_penalty_may_pass_from_one_output_to_another(microbatches):
    def forward(gan, batch):
        return (hidden := gan.G[0](batch["noise"])), gan.G[1:](hidden)

    def d_loss(gan, outputs):
        (slope,) = torch.autograd.grad(gan.D(outputs[1]).sum() + outputs[0].sum(), outputs[0], create_graph=True)
        return slope.square().mean()

    plain, gan = Gan(), Gan()
    for batch in plain.batches:
        plain_step(plain.opt_d, d_loss(plain, forward(plain, batch)))
    phases = [gt.Phase("d", updaters(gan)[0], lambda _, outputs: d_loss(gan, outputs))]
    run(gan, phases, lambda batch: forward(gan, batch), microbatches=microbatches)
    assert_near(gan.state(), plain.state())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_phases_gradient_is_freed_before_the_next_phase(microbatches):
    first, second, grads, alive = nn.Linear(2, 1), nn.Linear(2, 1), [], []
    optimizer = torch.optim.SGD(first.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: grads.append(weakref.ref(first.weight.grad)))

    def second_loss(batch):
        alive.append(grads[-1]() is not None)
        return second(batch).mean()

    phases = [
        gt.Phase("first", gt.Updater(optimizer), lambda batch: first(batch).mean()),
        gt.Phase("second", gt.Updater(torch.optim.SGD(second.parameters(), lr=0.1)), second_loss),
    ]
    gt.Engine(phases, microbatches=microbatches).step(torch.ones(4, 2))
    assert alive
    assert not any(alive)
