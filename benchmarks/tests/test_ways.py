"""The benchmark compares like with like."""

import os
from functools import cache
from unittest.mock import patch

import pytest
import torch

from benchmarks import costs, ways, workloads

WORKLOADS = {
    "hifigan": {"size": "tiny", "batch_size": 1},
    "dcgan": {"size": 16, "width": 8, "batch_size": 4},
    "small": {},
    "deep": {"layers": 2, "uses": 2},
}


@pytest.fixture(autouse=True)
def _restore_what_the_frameworks_set():
    with patch.dict(os.environ):
        yield


def trained(way, name, steps=2, **options):
    gan = workloads.build(name, "cpu", **WORKLOADS[name], **options)
    ways.load(way)(gan, gan.loader(steps))
    return gan.weights()


expected = cache(lambda name: trained(ways.USUAL, name))


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("way", [way for way in ways.WAYS if way != ways.USUAL])
def test_every_way_ends_on_the_weights_of_the_usual_loop(way, name):
    assert torch.equal(trained(way, name), expected(name))


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_last_step_moves_the_weights(name):
    assert not torch.equal(trained(ways.USUAL, name, steps=1), expected(name))


def test_the_recipe_does_the_work_of_the_usual_loop():
    start, recipe = trained(ways.USUAL, "hifigan", steps=0), trained("in_gradtight:recipe", "hifigan", fast=True)
    assert (recipe - expected("hifigan")).norm() < 0.01 * (recipe - start).norm()


def test_only_the_usual_loop_does_more_arithmetic_than_the_tuned_one():
    flops = {}
    for way in ways.WAYS:
        with costs.flops() as count:
            trained(way, "small", steps=1)
        flops[way] = count.value
    weight_gradients_of_d = 2 * 64 * (64 * 64 + 64 * 64 + 64)
    assert flops.pop(ways.USUAL) == flops[ways.TUNED] + weight_gradients_of_d
    assert len(set(flops.values())) == 1
