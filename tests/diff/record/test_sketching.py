import itertools
import math
import statistics

import pytest
import torch

from gradtight.diff.format.fingerprint import distance, equal, factor, gap
from gradtight.diff.record import sketching
from gradtight.diff.record.sketching import fingerprints, hashes, sample_hash


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_one_bit_of_any_element_changes_the_hash(dtype):
    x = torch.randn(1100).to(dtype)
    changed = x.repeat(len(x), 1)
    changed.diagonal().copy_(x.nextafter(torch.full_like(x, math.inf)))
    assert len(set(hashes([x, *changed]))) == len(x) + 1


def test_integers_are_hashed_whole():
    assert len(set(hashes([torch.tensor([2**40]), torch.tensor([2**40 + 1])]))) == 2


def test_any_swap_or_pair_of_flipped_signs_is_seen_and_measured():
    x = torch.randn(3 * sketching.WIDTH)
    places = [row * sketching.WIDTH + column for row in range(3) for column in range(8)]
    (before,) = fingerprints([x])()
    for pair in map(list, itertools.combinations(places, 2)):
        swapped, flipped = x.clone(), x.clone()
        swapped[pair], flipped[pair] = x[pair[::-1]], -x[pair]
        for other, after in zip((swapped, flipped), fingerprints([swapped, flipped])(), strict=True):
            assert not equal(before, after)
            assert 0.15 < distance(before, after) / (x - other).norm() < 3


def test_distances_are_estimated_without_bias_at_low_rank_too():
    ratios = []
    for _ in range(200):
        x, change = torch.randn(64, 128), 1e-3 * torch.randn(64, 1) * torch.randn(128)
        ratios.append(distance(*fingerprints([x, x + change])()) / float(change.norm()))
    assert 0.85 < statistics.median(ratios) < 1.1
    assert 0.2 < min(ratios) < max(ratios) < 2.5


def test_a_fingerprint_depends_on_values_alone(monkeypatch):
    x = torch.randn(4, 9, 11, 13).bfloat16().float().relu()
    (plain,) = fingerprints([x])()
    forms = [x.to(memory_format=torch.channels_last), x.bfloat16(), x.to_sparse(), torch.where(x == 0, -0.0, x)]
    monkeypatch.setattr(sketching, "CPU_BLOCK_ROWS", 3)
    with torch.autocast("cpu"):
        found = fingerprints([torch.full((7,), math.nan), torch.empty(0), *forms])()[2:]
    for other in found:
        assert other.hash == plain.hash
        assert other.sketch == pytest.approx(plain.sketch, abs=1e-5 * plain.norm)
        assert other.norm == pytest.approx(float(x.norm()))


@pytest.mark.parametrize("scale", [-1, 2.0**-16, 3, 1e-30, 1e25])
def test_a_factor_is_recovered(scale):
    x = torch.randn(700)
    a, b = fingerprints([x, scale * x])()
    assert gap(a, b) > 0.5
    assert factor([(a, b)], slack=1e-4) == pytest.approx(scale, rel=1e-5, abs=0)
    assert factor([tuple(fingerprints([x, scale * x.flip(0)])())], slack=0.05) is None


@pytest.mark.parametrize("x", [torch.arange(48.0).view(8, 2, 3), torch.arange(8), torch.eye(8).bool()])
def test_the_sample_hash_ignores_only_the_order_and_grouping_of_samples(x):
    assert sample_hash(x)() == sample_hash(x.flip(0))() == (sample_hash(x[:3])() + sample_hash(x[3:])()) % 2**32
    assert sample_hash(x)() != sample_hash(x[[0, 0, 2, 3, 4, 5, 6, 7]])()


def test_no_random_number_is_drawn():
    sketching._keys.cache_clear()
    x, state = torch.ones(5000), torch.get_rng_state()
    fingerprints([x])()
    assert torch.equal(state, torch.get_rng_state())
