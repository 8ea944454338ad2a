"""Optimizers that evaluate the loss themselves, against the same optimizers with a plain closure."""

import pytest
import torch

import gradtight as gt
from tests.training.oracle import assert_near, assert_same
from tests.training.zoo import WIDTH, mlp


class Sam(torch.optim.SGD):
    """Steps by the gradient at a point uphill, to which it goes through `.data`."""

    @torch.no_grad()
    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        shifts = [0.3 * weight.grad for weight in weights]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.data += shift
        closure()
        for weight, shift in zip(weights, shifts, strict=True):
            weight.data -= shift
        super().step()


class Ordinary(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def train(kind, engine_options=None, **updating):
    torch.manual_seed(0)
    net, calls = mlp(), []
    optimizer = kind(net.parameters(), lr=0.1)

    def loss(batch, output):
        calls.append(1)
        return (output - batch).square().mean()

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        (value := loss(batch, net(batch))).backward()
        return value

    if engine_options is not None:
        phase = gt.Phase("p", gt.Updater(optimizer, **updating), loss)
        engine = gt.Engine([phase], forward=net, modules={"net": net}, **engine_options)
    for batch in torch.randn(2, 6, WIDTH):
        if engine_options is not None:
            engine.step(batch)
            continue
        if kind is Sam:
            closure()
        optimizer.step(closure)
    return net.state_dict(), len(calls)


@pytest.mark.parametrize("kind", [Sam, Ordinary, torch.optim.LBFGS])
def test_the_weights_and_the_number_of_evaluations_are_the_plain_loops(kind):
    assert_same(train(kind, {}), train(kind))


def test_sam_takes_microbatches():
    assert_near(train(Sam, {"microbatches": 2})[0], train(Sam)[0])


def test_only_an_optimizer_that_evaluates_anew_is_refused_clipping_and_accumulation():
    assert_same(
        train(Ordinary, {}, clip_norm=0.1, accumulate=2), train(torch.optim.SGD, {}, clip_norm=0.1, accumulate=2)
    )
    with pytest.raises(gt.GradtightError, match="evaluates its loss anew"):
        train(Sam, {}, clip_norm=0.1)
