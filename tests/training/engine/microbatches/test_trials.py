"""What one graph cannot show is learned by evaluating the loss again, which leaves no trace."""

import copy

import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.updater.test_weighting import compiled, engine_of, errors, sgd, start, whole_batch


class FusedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


SCALED = {
    "a quarter": lambda out, y, net: 0.25 * errors(out).sum(),
    "one over the length": lambda out, y, net: 1 / len(y) * errors(out).sum(),
    "a weight over the length": lambda out, y, net: 0.1 / len(y) * errors(out).sum(),
    "over a constant": lambda out, y, net: errors(out).sum() / 12,
    "both": lambda out, y, net: errors(out).sum() / 4 + out.sum() / len(y),
    "a weight over a count": lambda out, y, net: 0.1 / max(1, int((y >= 0).sum())) * (errors(out) * (y >= 0)).sum(),
    "normalised mask": lambda out, y, net: (errors(out) * ((y >= 0) / (y >= 0).sum())).sum(),
    "rows summed first": lambda out, y, net: out.square().sum(0).mean(),
    "a mean times the length": lambda out, y, net: errors(out).mean() * len(y),
    "norms": lambda out, y, net: out.norm(1) + out.norm() ** 2,
    "a loop": lambda out, y, net: sum(each.square().mean() for each in out),
    "a learned number times data": lambda out, y, net: (net[0].bias[0] * y).sum(),
    "fused": lambda out, y, net: FusedSum.apply(out),
}


@pytest.mark.parametrize("microbatches", [3, 5, 12])
@pytest.mark.parametrize("name", SCALED)
def test_constants_are_told_from_counts(name, microbatches):
    net, x, y = start()
    engine_of(net, SCALED[name], microbatches).step((x, y))
    torch.testing.assert_close(net.state_dict(), whole_batch(SCALED[name])[0])


def test_a_sum_in_a_compiled_region_adds_up():
    net, x, y = start()
    engine_of(net, compiled(SCALED["a quarter"]), 3).step((x, y))
    torch.testing.assert_close(net.state_dict(), whole_batch(SCALED["a quarter"])[0])


def test_parts_from_split_are_probed_along_their_own_dimension():
    net, x, _ = start()
    phase = gt.Phase("a", sgd(net), lambda steps: errors(net(steps[0])).sum() / 12)
    gt.Engine([phase], microbatches=3, split=lambda batch, count: batch.chunk(count, 1)).step(x[None])
    torch.testing.assert_close(net.state_dict(), whole_batch(SCALED["over a constant"])[0])


def test_the_probe_leaves_no_trace():
    def run(reduce):
        torch.manual_seed(0)
        net, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), []

        def loss(x):
            seen.append(len(x))
            return reduce(net(x).square())

        engine = gt.Engine([gt.Phase("a", sgd(net), loss)], microbatches=2)
        for x in torch.randn(3, 8, 4):
            engine.step(x)
        return net.state_dict(), seen, torch.get_rng_state()

    torch.testing.assert_close(run(lambda x: x.sum() / x.numel()), run(torch.mean))


def test_only_a_loss_in_doubt_is_probed_and_only_once(capsys):
    for reduce, extra in [(lambda x: x.sum(1).mean(), 0), (torch.sum, 2)]:
        net, x, y = start()
        engine = engine_of(net, lambda out, y, net, reduce=reduce: print("call") or reduce(out), 2)
        for _ in range(3):
            engine.step((x, y))
        assert capsys.readouterr().out.count("call") == 6 + extra


@pytest.mark.parametrize("is_used", [True, False])
def test_a_scalar_that_an_earlier_phase_kept_may_be_logged_but_not_trained_on(is_used):
    (first, x, _), second, kept = start(), start()[0], {}

    def keeping(x):
        kept["level"] = (loss := first(x).square().mean()).detach()
        return loss

    def using(x):
        return gt.Loss(second(x).mean() * (1 - kept["level"] if is_used else 1), metrics=kept)

    engine = gt.Engine([gt.Phase("a", sgd(first), keeping), gt.Phase("b", sgd(second), using)], microbatches=2)
    if is_used:
        with pytest.raises(gt.GradtightError, match="another microbatch left in 'level'"):
            engine.step(x)
    else:
        assert engine.step(x)["b"].stepped


def test_state_that_goes_from_batch_to_batch_is_refused():
    class Recurrent(nn.GRUCell):
        hidden = None

        def forward(self, x):
            output = super().forward(x, self.hidden)
            self.hidden = output.detach()
            return output

    net = Recurrent(4, 4)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(gt.GradtightError, match="another microbatch left in 'hidden'"):
        gt.Engine([gt.Phase("a", sgd(net), lambda x: net(x).mean())], microbatches=2).step(torch.randn(8, 4))
    torch.testing.assert_close(net.state_dict(), before)


class Momentum(nn.Module):
    """A frozen copy that follows the trained layer, and a centre that follows the data."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x, names=()):
        self.key.weight.data = 0.9 * self.key.weight.data + 0.1 * self.query.weight.data
        loss = (self.query(x) - self.key(x) - self.centre).square().mean()
        self.centre.data.lerp_(x.mean(0), 0.1 + 0.01 * len(names))
        return loss


def test_frozen_parameters_that_a_forward_moves_see_the_whole_batch():
    net, batches, names = Momentum(), torch.randn(12, 8, 4), list("abcdefgh")
    plain = copy.deepcopy(net)
    engine = gt.Engine([gt.Phase("a", sgd(net), lambda batch: net(*batch))], microbatches=2)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for x in batches:
        engine.step((x, names))
        optimizer.zero_grad()
        plain(x, names).backward()
        optimizer.step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize("bad", [0, 15])
def test_a_nan_batch_does_not_stay_in_frozen_parameters(bad):
    net, batches = Momentum(), torch.randn(16, 8, 4)
    updater = sgd(net)
    for x in batches[:bad]:
        updater.minimize(net(x))
    before = copy.deepcopy(net.state_dict())
    with pytest.warns(gt.GradtightWarning):
        updater.minimize(net(batches[bad] * torch.nan))
    torch.testing.assert_close(net.state_dict(), before)
