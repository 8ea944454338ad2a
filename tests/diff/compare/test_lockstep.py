"""Runs on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradtight.diff.compare.compare import compare
from gradtight.diff.format import frames, trace
from gradtight.diff.record.recorder import Recorder
from tests.diff.runs import batches, network, regression
from tests.ranks import on_ranks

KINDS = ("ddp", "fsdp", "summed", "reordered", "bypassed")


def train(kind, rank, world_size):
    torch.manual_seed(0)
    model = network(8, 24, 3)
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    elif kind not in ("single", "bypassed"):
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(batches()):
        x, y = (part[rank::world_size] for part in batch)
        if (kind, step, rank) == ("reordered", 4, 1):
            x, y = x.flip(0), y.flip(0)
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        if kind == "summed":
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
        optimizer.step()


def record_rank(folder, kinds):
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for kind in kinds:
        recorder = Recorder(folder / kind, place=lambda: place)
        train(kind, *place)
        recorder.finish()


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    for kind in ("single", *KINDS):
        frames.create(folder / kind)
    record_rank(folder, ["single"])
    on_ranks(2, record_rank, folder, KINDS)
    for kind in ("single", *KINDS):
        trace.close(folder / kind)
    return folder


@pytest.mark.parametrize("pair", [("single", "ddp"), ("fsdp", "single"), ("ddp", "fsdp")])
def test_ranks_agree_with_one_process_on_the_joined_batch(traces, pair):
    comparison = compare(*(traces / kind for kind in pair), rtol=1e-5)
    assert (comparison.first, comparison.unchecked, comparison.steps["compared"]) == (None, [], 6)


def test_a_sum_for_a_mean_is_named_as_the_world_size(traces):
    for other in ("single", "ddp"):
        first = compare(traces / other, traces / "summed").first
        assert (first.step, first.stage, first.factor) == (0, "gradient", 2)
        assert "world size" in first.message


def test_the_rank_with_the_earliest_stage_is_named(traces):
    first = compare(traces / "ddp", traces / "reordered").first
    assert (first.step, first.stage, first.rank) == (4, "input", 1)


def test_a_gradient_that_was_not_reduced_is_named(traces):
    assert "the ranks of b do not agree" in compare(traces / "single", traces / "bypassed").first.message


def test_trainings_in_turn_are_paired_in_turn(tmp_path):
    def sweep(name, *runs):
        frames.create(tmp_path / name)
        for run in runs:
            recorder = Recorder(tmp_path / name)
            run()
            recorder.finish()
        trace.close(tmp_path / name)
        return tmp_path / name

    a = sweep("a", regression(), regression())
    first = compare(a, sweep("b", regression(), regression({"loss": torch.neg}))).first
    assert (first.process, first.step, first.stage) == (1, 3, "loss")
    first = compare(a, sweep("b", regression())).first
    assert (first.process, first.step, first.stage) == (1, 0, "schedule")
