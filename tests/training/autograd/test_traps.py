"""Where plain torch goes wrong without a word: the right result, or a refusal that names the cause."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradtight as gt
from tests.training.oracle import (
    assert_same,
    engine_loop,
    plain_loop,
    plain_step,
    summed,
    updater_loop,
    updaters,
)
from tests.training.zoo import WIDTH, ZOO, Gan, Heads, linear, mlp

STALE = "Updater 'g': the graph of this loss is stale, because Updater 'd' stepped"


def tuned_loop(gan):
    for batch in gan.batches:
        fake = gan.generate(batch)
        summed(gan.d_loss(batch, fake.detach())).backward()
        gan.D.requires_grad_(False)
        summed(gan.g_loss(batch, fake)).backward()
        gan.D.requires_grad_(True)


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
def test_no_more_flops_than_detaching_and_freezing_by_hand(loop):
    def flops(run):
        with FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # its hooks would ask for gradients of their own
            run(Gan())
            counter.mod_tracker.__enter__()
        return counter.get_total_flops()

    assert flops(loop) == flops(tuned_loop)


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
def test_a_custom_function_computes_no_unused_gradient(loop):
    asked = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(context, grad):
            asked.append(context.needs_input_grad)
            x, weight = context.saved_tensors
            return grad @ weight.T, x.T @ grad

    gan = Gan()
    gan.d_loss = gan.g_loss = lambda _, fake: Product.apply(fake, gan.D[0].weight).mean()
    loop(gan)
    assert asked == [(False, True), (True, False)] * len(gan.batches)


@pytest.mark.parametrize("optimizer", ["SGD", "fused Adam"])
def test_a_graph_made_stale_by_a_plain_optimizer_is_refused(optimizer):
    gan = Gan(optimizer=optimizer)
    g = gt.Updater(gan.opt_g)
    fake = gan.generate(batch := gan.batches[0])
    g_loss = gan.g_loss(batch, fake)
    plain_step(gan.opt_d, gan.d_loss(batch, fake.detach()))
    with pytest.raises(gt.GradtightError, match=f"stale, because the optimizer {optimizer.split()[-1]} stepped"):
        g.minimize(g_loss)


@pytest.mark.parametrize("optimizer", ["SGD", "fused Adam"])
@pytest.mark.parametrize("kind", [kind for kind in ZOO if kind != "sparse"])
def test_a_graph_made_stale_by_a_step_is_refused(kind, optimizer):
    gan = Gan(kind, optimizer)
    d, g = updaters(gan)
    fake = gan.generate(batch := gan.batches[0])
    g_loss = gan.g_loss(batch, fake)
    d.minimize(gan.d_loss(batch, fake))
    with pytest.raises(gt.GradtightError, match=STALE):
        g.minimize(g_loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_would_recompute_with_new_weights_is_refused(reentrant):
    first, second, x = linear(), linear(), torch.randn(3, WIDTH, requires_grad=True)
    d, g = (gt.Updater(torch.optim.SGD(net.parameters()), name=name) for net, name in ((first, "d"), (second, "g")))
    loss = checkpoint(nn.Sequential(first, nn.Tanh(), second), x, use_reentrant=reentrant).sum()
    d.minimize(first(x).sum())
    with pytest.raises(gt.GradtightError, match=STALE):
        g.minimize(loss)


def test_weights_that_were_frozen_in_the_forward_can_be_stale_too():
    gan = Gan(optimizer="fused Adam")
    d, g = updaters(gan)
    fake = gan.generate(batch := gan.batches[0])
    gan.D.requires_grad_(False)
    g_loss = gan.g_loss(batch, fake)
    gan.D.requires_grad_(True)
    d.minimize(gan.d_loss(batch, fake))
    with pytest.raises(gt.GradtightError, match=STALE):
        g.minimize(g_loss)


@pytest.mark.parametrize("size", [1, WIDTH, 8])
@pytest.mark.parametrize("kind", ZOO)
def test_stepped_weights_that_the_gradient_does_not_pass_are_no_obstacle(kind, size):
    def generator_first(gan, step_g, step_d):
        gan.G.train(size > 1), gan.D.train(size > 1)
        for batch in gan.batches:
            fake = gan.generate(batch)
            d_loss, g_loss = gan.d_loss(batch, fake), gan.g_loss(batch, fake)
            step_g(g_loss)
            step_d(d_loss)
        return gan.state()

    plain = Gan("checkpoint" if "reentrant" in kind else kind, size=size)
    expected = generator_first(plain, lambda x: plain_step(plain.opt_g, x), lambda x: plain_step(plain.opt_d, x))
    d, g = updaters(gan := Gan(kind, size=size))
    assert_same(generator_first(gan, g.minimize, d.minimize), expected)


def test_a_freed_graph_is_explained():
    gan = Gan()
    d, g = updaters(gan, accumulate=2)
    score = gan.D(gan.generate(gan.batches[0])).square().mean()
    d.minimize(score)
    with pytest.raises(gt.GradtightError, match=r"'g'.*retain_graph=True"):
        g.minimize(-score)


def test_a_reentrant_checkpoint_behind_an_unknown_callable_is_trained():
    class Block:
        def __init__(self):
            self.body = mlp()

        def __call__(self, x):
            return self.body(x)

    def run(step, reentrant):
        torch.manual_seed(0)
        block = Block()
        output = checkpoint(block, torch.randn(3, WIDTH, requires_grad=True), use_reentrant=reentrant)
        step(torch.optim.SGD(block.body.parameters(), lr=1), output.sum())
        return block.body.state_dict()

    assert_same(run(lambda optimizer, loss: gt.Updater(optimizer).minimize(loss), True), run(plain_step, False))


@pytest.mark.parametrize("loop", [updater_loop, engine_loop])
def test_parameters_behind_a_compiled_modules_unused_output_keep_none(loop):
    def compile_heads(network):
        assert isinstance(network.heads, Heads)
        network.heads.compile(backend="aot_eager")
        return network

    assert_same(loop(Gan("unused outputs", "AdamW", wrap=compile_heads)), plain_loop(Gan("unused outputs", "AdamW")))


def test_a_penalty_through_a_compiled_module_is_refused():
    d, _ = updaters(gan := Gan("compiled"))
    real = gan.batches[0]["real"].requires_grad_()
    with pytest.raises(gt.GradtightError, match=r"torch\.compile"):
        (slope,) = d.grad(gan.D(real).sum(), real, create_graph=True)
        d.minimize(slope.square().sum())


def test_simultaneous_play_through_a_compiled_module_is_exact_or_explained():
    gan = Gan("compiled")
    updater_loop(gan)  # compiles a backward that gives its buffers away
    d, g = updaters(gan)
    score = gan.D(gan.generate(gan.batches[0])).mean()
    with pytest.raises(gt.GradtightError, match="donated_buffer = False"):
        gt.minimize({d: score, g: -score})


def sgd(*modules):
    return torch.optim.SGD([each for module in modules for each in module.parameters()], lr=0.5)


def both_ways(program):
    """`program(step, recompute)` with Updaters and reentrant checkpoints, and with neither."""
    torch.manual_seed(0)
    ours = program(
        lambda optimizer, loss: gt.Updater(optimizer).minimize(loss),
        lambda function, x: checkpoint(function, x, use_reentrant=True),
    )
    torch.manual_seed(0)
    assert_same(*([each.state_dict() for each in run] for run in (ours, program(plain_step, lambda f, x: f(x)))))


def test_a_reentrant_checkpoint_does_not_lead_into_a_stepped_generator():
    def program(step, recompute):
        generator, stem, body = mlp(), linear(), mlp()
        fake = generator(torch.randn(3, WIDTH))
        step(sgd(generator), recompute(body, stem(fake)).sum())
        step(sgd(stem, body), -recompute(body, stem(fake)).sum())
        return generator, stem, body

    both_ways(program)


def test_a_reentrant_checkpoint_may_close_over_an_activation():
    def program(step, recompute):
        encoder, body, x = mlp(), mlp(), torch.randn(3, WIDTH, requires_grad=True)
        code = encoder(x.detach())
        step(sgd(encoder), recompute(lambda x: body(x + code), x).square().sum())
        return encoder, body

    both_ways(program)


def test_freezing_does_not_cut_off_a_reentrant_checkpoint():
    plain, gan = Gan(), Gan()
    d, g = updaters(gan)

    def loss(batch):
        return checkpoint(gan.D, gan.generate(batch), use_reentrant=True).square().mean()

    gt.Engine([gt.Phase("d", d, loss), gt.Phase("g", g, loss)]).step(batch := gan.batches[0])
    for optimizer in (plain.opt_d, plain.opt_g):
        plain_step(optimizer, plain.D(plain.generate(batch)).square().mean())
    assert_same(gan.state(), plain.state())


def test_two_parameters_that_share_one_gradient_tensor_are_each_unscaled_once():
    first, second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    updater = gt.Updater(torch.optim.SGD([first, second], lr=1), scaler=torch.amp.GradScaler("cpu"))
    updater.minimize(((first.view(1, 2) + second.view(1, 2)) * torch.tensor([[1.0, 2.0]])).sum())
    assert first.tolist() == second.tolist() == [-1, -2]


@pytest.mark.parametrize("use", [lambda table: table[torch.arange(3)], lambda table: 1 + table[:1].expand(30, WIDTH)])
def test_what_was_looked_up_in_a_stepped_table_is_not_stale(use):
    table, decoder = nn.Parameter(torch.randn(20, WIDTH)), mlp()
    loss = decoder(use(table)).sum()
    gt.Updater(torch.optim.SGD([table])).minimize(loss, retain_graph=True)
    assert gt.Updater(sgd(decoder)).minimize(loss).stepped


def test_a_graph_from_another_thread_is_not_taken_for_old():
    network = mlp()
    updater = gt.Updater(sgd(network))

    def step():
        return updater.minimize(network(torch.ones(WIDTH)).sum()).stepped

    with ThreadPoolExecutor(1) as pool:
        assert step() and step() and pool.submit(step).result() and step()


def test_an_in_place_mistake_of_the_users_is_not_blamed_on_a_step():
    gan = Gan()
    d, g = updaters(gan)
    fake = gan.generate(batch := gan.batches[0]).sigmoid().mul_(2)
    d.minimize(gan.d_loss(batch, fake))
    with pytest.raises(RuntimeError, match="output 0 of Sigmoid"):
        g.minimize(gan.g_loss(batch, fake))


def test_deep_reentrant_checkpoints_may_close_over_their_own_outputs():
    def program(step, recompute):
        stem, body = linear(), mlp()
        features = [torch.randn(3, WIDTH)]
        features.append(stem(features[0]))
        for _ in range(2):
            features.append(recompute(lambda x: body(x + features[0]), features[-1]))
        step(sgd(stem, body), features[-1].sum())
        return stem, body

    both_ways(program)


def test_simultaneous_play_keeps_no_graph_that_is_not_shared():
    updater_loop(gan := Gan("compiled"))
    d, g = updaters(gan)
    updates = gt.minimize({d: gan.D(gan.batches[0]["real"]).mean(), g: gan.generate(gan.batches[0]).mean()})
    assert updates[d].stepped and updates[g].stepped


NETWORKS = {"body": linear()}


class Borrower(nn.Module):
    """It runs a network that is none of its submodules."""

    def forward(self, x):
        return NETWORKS["body"](x)


class Inverted(torch.autograd.Function):
    """Keeps nothing but its input, and finds its network again in the backward."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return NETWORKS["body"](x)

    @staticmethod
    def backward(context, grad):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            NETWORKS["body"](x).backward(grad)
        return x.grad


@pytest.mark.parametrize(
    "block",
    [
        lambda x: torch.stack([NETWORKS["body"](row) for row in x]),
        lambda x: globals()["NETWORKS"]["body"](x),
        lambda x: sys.modules[__name__].NETWORKS["body"](x),
        Borrower(),
        Borrower().forward,
        Inverted.apply,
    ],
)
def test_a_recomputed_network_is_trained_however_it_is_named(block):
    def program(step, recompute):
        body, head, x = NETWORKS["body"], linear(), torch.randn(3, WIDTH, requires_grad=True)
        body.reset_parameters()
        if block != Inverted.apply:
            output = recompute(block, x)
        elif step is plain_step:
            output = body(x)
        else:
            output = block(x)
        step(sgd(body, head), head(output).square().mean())
        return copy.deepcopy(body), head

    both_ways(program)


def test_a_judge_may_differentiate_by_the_parameters_that_it_is_given():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(context, function, *inputs):
            context.function = function
            context.save_for_backward(*inputs)
            return function(inputs[0])

        @staticmethod
        def backward(context, grad):
            x, *parameters = context.saved_tensors
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return None, *torch.autograd.grad(context.function(x), [x, *parameters], grad)

    plain, gan = Gan(), Gan()
    plain.g_loss = lambda _, fake: plain.D(fake).mean()
    gan.g_loss = lambda _, fake: Recomputed.apply(gan.D, fake, *gan.D.parameters()).mean()
    assert_same(engine_loop(gan), plain_loop(plain))


@pytest.fixture
def backward_thread(monkeypatch):
    """As on an accelerator, where backwards run on one thread of their own."""
    run = torch.autograd._engine_run_backward
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: pool.submit(run, *a, **k).result())
        yield


@pytest.mark.usefixtures("backward_thread")
@pytest.mark.parametrize("make", [mlp, lambda: nn.Conv1d(3, 1, 2, bias=False)])
def test_a_penalty_from_the_backwards_thread_is_stale_only_after_a_step(make):
    network = make()
    first, second = (gt.Updater(torch.optim.Adam(network.parameters(), fused=True)) for _ in range(2))

    def penalty():
        x = torch.randn(3, 3, WIDTH, requires_grad=True)
        return torch.autograd.grad(network(x).sum(), x, create_graph=True)[0].square().mean()

    assert all(first.minimize(penalty()).stepped for _ in range(10))
    old = penalty()
    second.minimize(penalty())
    with pytest.raises(gt.GradtightError, match="stale"):
        first.minimize(old)


def test_a_gradient_penalty_through_a_compiled_module_is_explained():
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    x = torch.randn(4, 2, requires_grad=True)
    score = torch.compile(net, backend="aot_eager")(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    with pytest.raises(gt.GradtightError, match="Call the uncompiled module for the penalty"):
        gt.Updater(torch.optim.SGD(net.parameters())).minimize(score + slope.square().sum())
