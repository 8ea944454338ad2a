"""With microbatches, state in modules moves as it does for the whole batch."""

import copy

import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.oracle import assert_near, plain_step, updaters
from tests.training.zoo import WIDTH, Codebook, Gan, mlp


def cut_and_plain(prepare):
    """Asserts that a GAN in microbatches ends as its plain loop does. `prepare` returns any further networks."""
    states = []
    for is_plain in (False, True):
        gan = Gan(size=7)
        others = prepare(gan) or []
        phases = map(gt.Phase, "dg", updaters(gan), (gan.d_loss, gan.g_loss))
        named = {"G": gan.G, "D": gan.D}
        engine = gt.Engine(phases, forward=gan.generate, modules=named, microbatches=3)
        for batch in gan.batches:
            if is_plain:
                fake = gan.generate(batch)
                plain_step(gan.opt_d, gan.d_loss(batch, fake.detach()))
                plain_step(gan.opt_g, gan.g_loss(batch, fake))
            else:
                engine.step(batch)
        states.append([gan.state(), [each.state_dict() for each in others]])
    assert_near(*states)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(20, WIDTH))
        self.position = 0

    def forward(self, x):
        self.keys[(self.position + torch.arange(len(x))) % 20] = x.detach()
        self.position += len(x)
        return x


@pytest.mark.parametrize("kind", [Codebook, Queue])
def test_buffers_learn_from_the_whole_batch_in_the_forward(kind):
    cut_and_plain(lambda gan: [gan.G.insert(1, kind())])


@pytest.mark.parametrize("make", [lambda: mlp(Codebook()), lambda: mlp(wrap=nn.utils.spectral_norm)])
def test_a_judge_that_nobody_named_moves_as_for_the_whole_batch(make):
    def prepare(gan):
        judge = make().requires_grad_(False)
        gan.g_loss = lambda batch, fake: judge(fake).square().mean()
        return [judge]

    cut_and_plain(prepare)


def test_a_codebook_that_cannot_be_called_again_is_refused():
    net, codebook = mlp(), Codebook()
    phase = gt.Phase("p", gt.Updater(torch.optim.SGD(net.parameters())), lambda x: codebook.forward(net(x)).mean())
    with pytest.raises(gt.GradtightError, match="would learn from one microbatch only"):
        gt.Engine([phase], modules={"net": net, "codebook": codebook}, microbatches=2).step(torch.randn(8, WIDTH))


KEPT = {}


@pytest.mark.parametrize("place", ["module", "dict", "object", "variable"])
def test_a_tensor_that_is_left_for_a_later_phase_is_that_parts(place):
    def prepare(gan):
        d_loss, variable = gan.d_loss, None
        holder = {"module": vars(gan.D[0]), "dict": KEPT, "object": vars(gan), "variable": {}}[place]

        def leaving(batch, fake):
            nonlocal variable
            variable = holder["features"] = [gan.D(batch["real"]).detach()]
            return d_loss(batch, fake)

        def taking(_, fake):
            (features,) = variable if place == "variable" else holder["features"]
            return (fake - features).square().mean()

        gan.d_loss, gan.g_loss = leaving, taking

    cut_and_plain(prepare)


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_replay_sees_a_target_network_as_it_was_before_a_callback_moved_it(is_apart):
    def run(microbatches):
        gan = Gan()
        target = copy.deepcopy(gan.D).requires_grad_(False)

        class Follow(gt.Callback):
            def after_step(self, engine, phase):
                target[-1].bias.add_(0.1)

        def forward(batch):
            fake, aim = gan.generate(batch), target(batch["real"])
            return (fake, aim) if is_apart else (fake - aim, 0)

        losses = lambda batch, out: gan.d_loss(batch, out[0]), lambda _, out: (out[0] - out[1]).square().mean()
        phases = map(gt.Phase, "dg", updaters(gan), losses)
        engine = gt.Engine(phases, forward=forward, callbacks=[Follow()], microbatches=microbatches)
        for batch in gan.batches:
            engine.step(batch)
        return gan.state()

    assert_near(run(2), run(1))


def test_a_replay_is_checked_in_later_steps_too():
    gan, own = Gan(), torch.Generator()

    def forward(batch):
        return gan.generate(batch) + engine.step_count * torch.rand((), generator=own)

    engine = gt.Engine(map(gt.Phase, "dg", updaters(gan), (gan.d_loss, gan.g_loss)), forward=forward, microbatches=2)
    engine.step(gan.batches[0])
    with pytest.raises(gt.GradtightError, match="other values when it was replayed"):
        engine.step(gan.batches[1])


@pytest.mark.parametrize("uses_both", [False, True])
def test_a_late_penalty_is_refused_only_if_it_passes_from_one_output_to_another(uses_both):
    gan = Gan()

    def forward(batch):
        return (fake := gan.generate(batch)), fake.sin()

    def penalty(_, outputs):
        score = gan.D(outputs[0] + outputs[1] if uses_both else outputs[0]).sum()
        return torch.autograd.grad(score, outputs[0], create_graph=True)[0].square().mean()

    d, _ = updaters(gan)
    phases = [gt.Phase("d", d, lambda _, outputs: gan.D(outputs[1]).mean()), gt.Phase("penalty", d, penalty)]
    engine = gt.Engine(phases, forward=forward, modules={"D": gan.D}, microbatches=2)
    if uses_both:
        with pytest.raises(gt.GradtightError, match="differentiates by one output"):
            engine.step(gan.batches[0])
    else:
        assert engine.step(gan.batches[0])["penalty"].stepped
