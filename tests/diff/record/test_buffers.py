"""What networks hold besides their trained weights."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradtight.diff.compare.compare import compare
from gradtight.diff.record import buffers
from gradtight.diff.record.recorder import record
from tests.diff.format.test_trace import FIXTURE, exact_run
from tests.diff.runs import batches, network


def run(momentum=0.1, decay=0.9, affine=True, wrap=lambda model: model, average=True, after=lambda model: None):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(8, momentum=momentum, affine=affine), network(8, 6, 3))
        shadow = copy.deepcopy(model[1]) if average else nn.Identity()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        called = wrap(model)
        for x, y in batches():
            optimizer.zero_grad()
            (called(x + 2) - y).square().mean().backward()
            optimizer.step()
            for mean, weight in zip(shadow.parameters(), model[1].parameters(), strict=False):
                mean.data.lerp_(weight.data, 1 - decay)
        after(model)

    return train


@pytest.mark.parametrize("rtol", [0, 1e-3])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_other_running_statistics_are_a_difference(diff, momentum, affine, rtol):
    first = diff(run(affine=affine), run(momentum, affine=affine), rtol=rtol).first
    assert (first.step, first.stage, first.parameter) == (0, "buffers", "model.0.running_mean")


@pytest.mark.parametrize("always_read", [0, buffers.ALWAYS_READ_ELEMENTS])
def test_an_average_that_is_never_called_is_compared(diff, monkeypatch, always_read):
    monkeypatch.setattr(buffers, "ALWAYS_READ_ELEMENTS", always_read)
    first = diff(run(), run(decay=0.5)).first
    assert (first.step, first.stage, first.parameter) == (1, "buffers", "shadow.0.weight")


def test_a_validation_after_the_last_step_counts_if_it_is_in_train_mode(diff):
    def validated(training):
        return run(after=lambda model: model.train(training)(torch.rand(4, 8)))

    assert diff(run(), validated(False)).same
    assert diff(validated(True), validated(True)).same
    first = diff(run(), validated(True)).first
    assert (first.step, first.stage, first.parameter) == (5, "buffers", "model.0.running_mean")
    assert diff(run(), validated(True), steps=6).same


def test_a_port_may_nest_its_modules_otherwise_and_add_constants(diff):
    def wrap(model):
        outer = nn.Sequential(nn.Identity(), *model)
        outer.register_buffer("table", torch.arange(8.0))
        return outer

    comparison = diff(run(), run(wrap=wrap))
    assert (comparison.same, comparison.unchecked) == (True, [])


def test_an_average_in_one_run_only_is_unchecked(diff):
    comparison = diff(run(), run(average=False))
    assert comparison.same
    assert "shadow.0.weight in a" in comparison.unchecked[0]


def test_a_trace_from_before_buffers_were_recorded_still_compares(tmp_path):
    def with_a_counter():
        counter = nn.Module()
        counter.register_buffer("steps", torch.zeros(()))
        hook = register_optimizer_step_post_hook(lambda *_: counter.steps.add_(1))
        with hook:
            exact_run()

    record(with_a_counter, tmp_path / "new")
    comparison = compare(FIXTURE, tmp_path / "new")
    assert (comparison.same, comparison.unchecked) == (True, ["buffers, which the gradtight that recorded a left out"])
