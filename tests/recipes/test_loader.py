from pathlib import Path

import numpy as np
import pytest
import torch

import gradtight as gt
from gradtight.recipes.loader import SHORTEST_EPOCH, Loader
from gradtight.recipes.reading import BrokenFileError


class Numbers:
    def __init__(self, count, broken=()):
        self.count, self.broken, self.drawn = count, broken, 0

    def __len__(self):
        return self.count

    def draw(self, index, random):
        self.drawn += 1
        if index in self.broken:
            raise BrokenFileError(Path(f"{index}.wav"), "damaged")
        return {"x": np.float32([index, random.random()])}


def epoch(loader, number=0):
    loader.set_epoch(number)
    return torch.cat([batch["x"] for batch in loader])


def test_an_epoch_has_each_example_once_and_depends_only_on_seed_and_number():
    loader = Loader(Numbers(400), 4, seed=1)
    first, second = epoch(loader, 0), epoch(loader, 1)
    assert sorted(first[:, 0].tolist()) == list(range(400))
    assert torch.equal(second, epoch(Loader(Numbers(400), 4, seed=1), 1))
    assert not (first[:, 1] == second[:, 1]).any()
    assert not (second[:, 1] == epoch(Loader(Numbers(400), 4, seed=2), 0)[:, 1]).any()


def test_fewer_examples_than_a_batch_are_repeated_evenly_with_fresh_chance():
    seen = epoch(Loader(Numbers(2), 3, seed=0))
    assert seen[:, 0].long().bincount().tolist() == [3 * SHORTEST_EPOCH // 2] * 2
    assert len(seen[:, 1].unique()) == len(seen)


def test_a_resume_loads_only_what_is_left():
    loader = Loader(Numbers(400), 4, seed=0)
    whole = epoch(loader, 3)
    batches = iter(loader)
    for _ in range(90):
        next(batches)

    resumed = Loader(Numbers(400), 4, seed=0)
    resumed.load_state_dict(loader.state_dict())

    assert torch.equal(epoch(resumed, 3), whole[360:])
    assert resumed.source.drawn == 40


def test_a_file_that_is_lost_in_mid_run_is_named_and_replaced():
    with pytest.warns(gt.GradtightWarning, match=r"2\.wav cannot be read \(damaged\)"):
        seen = epoch(Loader(Numbers(4, broken=[2]), 2, seed=0))
    assert set(seen[:, 0].tolist()) == {0, 1, 3}
    assert len(seen) == 2 * SHORTEST_EPOCH


@pytest.mark.filterwarnings("ignore::gradtight.GradtightWarning")
@pytest.mark.parametrize(("count", "lost"), [(1, 1), (4, 2), (400, 6), (2000, 21)])
def test_losing_more_than_a_few_files_ends_the_run(count, lost):
    epoch(Loader(Numbers(count, broken=range(lost - 1)), 4, seed=0))
    with pytest.raises(gt.GradtightError, match="lost since the start"):
        epoch(Loader(Numbers(count, broken=range(lost)), 4, seed=0))
