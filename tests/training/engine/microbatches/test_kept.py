"""Tensors that reach a loss by another way than its arguments."""

import pytest

import gradtight as gt
from tests.training.oracle import assert_same, plain_step, summed, updaters
from tests.training.zoo import Gan


@pytest.mark.parametrize("forward", [None, lambda batch: None], ids=["no forward", "a forward"])
def test_a_generator_output_that_the_discriminators_loss_keeps_trains_the_generator(forward):
    def losses(gan):
        kept = {}

        def d_loss(batch, *_):
            kept["fake"] = gan.generate(batch)
            return gan.d_loss(batch, kept["fake"].detach())

        return d_loss, lambda batch, *_: summed(gan.g_loss(batch, kept["fake"])) + gan.generate(batch).mean()

    plain, gan = Gan(), Gan()
    engine = gt.Engine(map(gt.Phase, "dg", updaters(gan), losses(gan)), forward=forward)
    for batch in gan.batches:
        engine.step(batch)
        for optimizer, loss in zip((plain.opt_d, plain.opt_g), losses(plain), strict=True):
            plain_step(optimizer, loss(batch))
    assert_same(gan.state(), plain.state())


def test_a_score_that_the_generators_loss_keeps_is_refused():
    gan, kept = Gan(), {}
    d, g = updaters(gan)

    def g_loss(batch, fake):
        kept["score"] = gan.D(fake).mean()
        return -kept["score"]

    phases = [gt.Phase("g", g, g_loss), gt.Phase("d", d, lambda _, fake: kept["score"] - gan.D(-fake).mean())]
    with pytest.raises(gt.GradtightError, match="phase 'g' computed while its parameters were frozen"):
        gt.Engine(phases, forward=gan.generate).step(gan.batches[0])


def test_a_tensor_that_is_left_from_another_microbatch_is_refused():
    gan, kept = Gan(), {}
    d = updaters(gan)[0]

    def forward(batch):
        kept["fake"] = gan.generate(batch)
        return kept["fake"]

    phases = [gt.Phase(name, d, lambda batch, _: gan.d_loss(batch, kept["fake"])) for name in ("first", "second")]
    with pytest.raises(gt.GradtightError, match="computed for another microbatch"):
        gt.Engine(phases, forward=forward, microbatches=2).step(gan.batches[0])


@pytest.mark.parametrize("microbatches", [1, 2])
def test_what_a_discriminators_loss_made_of_the_forwards_output_is_refused(microbatches):
    gan, kept = Gan(), {}

    def d_loss(batch, fake):
        kept["energy"] = fake.square()
        return gan.d_loss(batch, fake)

    losses = d_loss, lambda batch, fake: summed(gan.g_loss(batch, fake)) + kept["energy"].mean()
    engine = gt.Engine(map(gt.Phase, "dg", updaters(gan), losses), forward=gan.generate, microbatches=microbatches)
    with pytest.raises(gt.GradtightError, match="the loss of phase 'd' kept"):
        engine.step(gan.batches[0])
