import random
import tracemalloc

import pytest
import torch
from torch import nn

from gradtight.diff.compare import growth
from gradtight.diff.compare.compare import compare
from gradtight.diff.compare.comparison import STAGES
from gradtight.diff.record.recorder import record
from gradtight.errors import GradtightError
from tests.diff.runs import gan, network, regression


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "buffers"])
@pytest.mark.parametrize(("rtol", "size"), [(0, 0), (1e-3, 0.05)])
def test_a_planted_difference_is_placed(diff, stage, rtol, size):
    chance = random.Random(f"{stage} {rtol}")
    for _ in range(4):
        seed, at = chance.randrange(10_000), chance.randrange(2 if stage == "update" else 0, 12)
        first = diff(gan(seed=seed), gan(stage, at, seed, size=size), rtol=rtol).first
        assert (first.step, first.stage, first.optimizer) == (at, stage, "opt_g" if at % 2 else "opt_d")
        assert {place.run for place in first.locations if place.file.endswith("runs.py")} == {"a", "b"}
        if stage in ("weights", "gradient", "update"):
            assert first.parameters == [f"{'gen' if at % 2 else 'disc'}.2.weight"]


def test_equal_runs_leave_nothing_unchecked(diff):
    comparison = diff(gan(), gan())
    assert (comparison.same, comparison.unchecked, comparison.growth) == (True, [], [])
    assert comparison.steps == {"a": 12, "b": 12, "compared": 12}


def test_a_shorter_run_differs_where_it_ends_unless_the_steps_are_limited(diff):
    first = diff(gan(), gan(steps=7)).first
    assert (first.step, first.stage, first.optimizer) == (7, "schedule", "opt_g")
    assert "b has ended after 7 steps" in first.message
    limited = diff(gan(), gan(steps=7), steps=7)
    assert limited.same
    assert limited.unchecked == ["what follows the first 7 steps, as --steps asks"]


def test_twin_networks_in_another_order_are_a_schedule_and_another_seed_is_not(diff):
    def twins(order, seed=0):
        torch.manual_seed(seed)
        left, right = network(3, 3), network(3, 3)
        opt_left, opt_right = (torch.optim.SGD(net.parameters()) for net in (left, right))
        for optimizer in [opt_left, opt_right][::order]:
            optimizer.step()

    assert diff(lambda: twins(1), lambda: twins(-1)).first.stage == "schedule"
    assert diff(lambda: twins(1), lambda: twins(1, seed=1)).first.stage == "weights"


def test_runs_without_steps_are_not_called_the_same(diff):
    with pytest.raises(GradtightError, match="neither run took an optimizer step"):
        diff(list, list)
    assert diff(gan(), list).first.step == 0


@pytest.mark.parametrize("rtol", [-1, 1, float("nan")])
def test_a_senseless_tolerance_is_refused(diff, rtol):
    with pytest.raises(GradtightError, match="rtol"):
        diff(list, list, rtol=rtol)


def normed():
    return nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 3))


def test_rtol_passes_a_gradient_that_is_all_rounding_noise_and_says_so(diff):
    def double(model):
        model.double().register_forward_pre_hook(lambda _, given: given[0].double())
        return model

    runs = regression(build=normed), regression(build=lambda: double(normed()))
    assert not diff(*runs).same
    comparison = diff(*runs, rtol=1e-4)
    assert comparison.same
    gradient, values, mean = comparison.unchecked
    assert ("model.0.bias" in gradient, "model.0.bias" in values, "model.1.running_mean" in mean) == (True,) * 3


@pytest.mark.parametrize(("half", "rtol"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
def test_rtol_passes_half_precision_and_sees_a_permuted_layer_through_it(diff, half, rtol):
    def permute(model):
        model[2].weight.grad.copy_(model[2].weight.grad.flip(1))

    full = regression(optimizer=torch.optim.SGD)
    assert diff(full, regression(optimizer=torch.optim.SGD, half=half)).first.stage == "loss"
    assert diff(full, regression(optimizer=torch.optim.SGD, half=half), rtol=rtol).same
    first = diff(full, regression({"gradient": permute}, optimizer=torch.optim.SGD, half=half), rtol=rtol).first
    assert (first.step, first.stage, first.parameters) == (3, "gradient", ["model.2.weight"])


def test_the_gap_is_followed_to_the_end_and_agrees_with_the_weights(diff):
    runs = regression(steps=30), regression({"loss": torch.neg}, steps=30)
    comparison = diff(*runs)
    a, b = (nn.utils.parameters_to_vector(run().parameters()).detach() for run in runs)
    assert [step for step, _ in comparison.growth] == [3, 4, 13, 29]
    assert comparison.growth[-1][1] == pytest.approx(float((a - b).norm() / a.norm()), rel=0.5)
    assert comparison.gaps.layers == ["model.0", "model.2"]
    assert [any(row) for row in comparison.gaps.weights] == [False] * 3 + [True] * 27


def test_memory_and_the_table_do_not_grow_with_the_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(growth, "MOST_ROWS", 8)
    monkeypatch.setattr(growth, "MOST_COLUMNS", 1)
    anew = {"optimizer": lambda old: torch.optim.SGD(old.param_groups[0]["params"])}
    peaks = []
    for steps in (30, 30, 300):
        record(regression(steps=steps), tmp_path / "a")
        record(regression(anew, at=None, steps=steps), tmp_path / "b")
        tracemalloc.start()
        table = compare(tmp_path / "a", tmp_path / "b").gaps
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
    assert (table.steps, table.layers) == (list(range(0, 300, 64)), ["model.0 … model.2"])
