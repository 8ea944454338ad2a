"""What each kind of difference is called."""

import math

import pytest
import torch
from torch import nn

from tests.diff.runs import batches, network, regression


def scale_gradients(factor):
    def change(model):
        for parameter in model.parameters():
            parameter.grad.mul_(factor)

    return change


def set_gradient(value):
    return lambda model: setattr(model[2].weight, "grad", value(model[2].weight.grad))


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def permute(model):
    model[0].weight.copy_(model[0].weight.flip(0))


@pytest.mark.parametrize(
    ("plant", "stage", "words"),
    [
        ({"weights": permute}, "weights", "permuted or signs flipped; something changed it"),
        ({"batch": lambda xy: [t.flip(0) for t in xy]}, "input", "the same batch in another order"),
        ({"batch": lambda xy: [t[:9] for t in xy]}, "input", "shape [16, 8] in a and [9, 8] in b"),
        ({"batch": lambda xy: (xy[0] * 255, xy[1])}, "input", "255 times larger in b"),
        ({"loss": lambda loss: loss / 4}, "loss", "4 times smaller in b"),
        ({"loss": lambda loss: loss + 0.3}, "loss", "the gradient of this step is the same"),
        ({"gradient": scale_gradients(2.0**-16)}, "gradient", "65,536 times smaller in b"),
        ({"gradient": set_gradient(lambda grad: grad * 1.01)}, "gradient", "1.01 times larger in b"),
        ({"gradient": set_gradient(torch.neg)}, "gradient", "opposite sign"),
        ({"gradient": set_gradient(lambda grad: None)}, "gradient", "None in b"),
        ({"gradient": set_gradient(torch.zeros_like)}, "gradient", "all zeros in b"),
        ({"gradient": set_gradient(lambda grad: grad * math.nan)}, "gradient", "not finite in b"),
        ({"gradient": clip}, "gradient", "not clipped in a and clipped at 0.01 in b"),
        ({"clear": lambda _: False}, "gradient", "in b it still holds the gradient of this optimizer's last"),
        (
            {"optimizer": lambda opt: opt.param_groups[0].update(betas=(0.9, 0.9989))},
            "hyperparameters",
            "betas is (0.9, 0.999) in a and (0.9, 0.9989) in b",
        ),
        ({"optimizer": lambda opt: opt.state.clear()}, "update", "the optimizer's state differs"),
        (
            {"optimizer": lambda opt: torch.optim.Adam(opt.param_groups[0]["params"], lr=0.01)},
            "update",
            "b has made its optimizer anew",
        ),
        (
            {"optimizer": lambda opt: torch.optim.RAdam(opt.param_groups[0]["params"], lr=0.01)},
            "hyperparameters",
            "Adam in a and RAdam in b",
        ),
    ],
)
@pytest.mark.parametrize("rtol", [0, 1e-3])
def test_a_difference_is_explained(diff, plant, stage, words, rtol):
    first = diff(regression(), regression(plant), rtol=rtol).first
    assert (first.step, first.stage) == (3, stage)
    assert words in first.message


def test_another_width_is_a_difference_of_the_weights(diff):
    first = diff(regression(), regression(build=lambda: network(8, 25, 3))).first
    assert (first.step, first.stage, first.parameter) == (0, "weights", "model.0.weight")
    assert "[25, 8]" in first.message


def test_an_implementation_counts_only_where_it_changes_the_result(diff):
    assert diff(regression(foreach=False), regression(foreach=True)).same
    assert diff(regression(), regression(fused=True), rtol=1e-4).same


def test_groups_may_be_arranged_otherwise_and_frozen_parameters_left_out(diff):
    def frozen():
        model = network(8, 8, 8, 3)
        model[0].requires_grad_(False)
        return model

    def regrouped(parameters, **settings):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.optim.Adam([{"params": trained[1::2]}, {"params": trained[::2]}], **settings)

    comparison = diff(regression(build=frozen), regression(build=frozen, optimizer=regrouped))
    assert comparison.same
    assert comparison.unchecked == ["model.0.weight, model.0.bias: only in a's opt, and without a gradient there"]


def accumulate(parts, divide=True):
    def run():
        torch.manual_seed(0)
        model = network(8, 24, 3)
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in batches():
            opt.zero_grad()
            for inputs, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
                ((model(inputs) - targets).square().mean() / (parts if divide else 1)).backward()
            opt.step()

    return run


def test_accumulation_lines_up_with_the_whole_batch_and_a_missing_division_is_named(diff):
    comparison = diff(accumulate(1), accumulate(4), rtol=1e-5)
    assert (comparison.same, comparison.unchecked) == (True, [])
    first = diff(accumulate(1), accumulate(4, divide=False)).first
    assert (first.stage, first.factor) == ("gradient", 4)
    assert "accumulation count" in first.message


class Preprocessing(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 2)


def test_calls_that_do_not_line_up_are_unchecked_and_not_blamed_later(diff):
    def doubled(plant):
        wrapped = {"batch": lambda xy: (xy[0] * 2, xy[1])} | plant
        return regression(wrapped, at=None, build=lambda: Preprocessing(*network(8, 24, 3)))

    comparison = diff(regression(), doubled({}))
    assert comparison.same
    assert "inputs to model in b that line up with none in a" in comparison.unchecked
    factors = iter([1, 1, 2, 1, 1, 1])
    first = diff(regression(), doubled({"gradient": lambda m: scale_gradients(next(factors))(m)})).first
    assert (first.step, first.stage) == (2, "gradient")
