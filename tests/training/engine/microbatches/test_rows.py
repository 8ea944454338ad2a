import numpy as np
import pytest
import torch

import gradtight as gt
from gradtight.training.engine.microbatches.rows import Rows

X = torch.arange(4.0)[:, None]


@pytest.mark.parametrize(
    "targets",
    [
        (5, 6, 7, 8),
        list(torch.arange(4)),
        [torch.ones(count, 4) for count in (2, 4, 0, 1)],
        tuple({"boxes": torch.ones(3, 4), "name": name} for name in "abcd"),
        [np.ones(3)] * 4,
        [[1], [2, 3], [], [4]],
    ],
)
def test_a_list_of_the_samples_own_things_is_cut_with_them(targets):
    x, taken = Rows((X, targets), {}).take(1, 2)
    assert x.tolist() == [[1], [2]]
    assert list(map(id, taken)) == list(map(id, targets[1:3]))


def test_views_are_cut_each_and_a_shape_is_not():
    part = Rows({"views": [X, X, X], "shape": torch.Size([1, 2, 3, 4]), "pair": (8, 8)}, {}).take(0, 1)
    assert ([len(view) for view in part["views"]], len(part["shape"]), part["pair"]) == ([1, 1, 1], 4, (8, 8))


def test_a_list_that_could_be_either_goes_by_earlier_batches_or_is_refused():
    short, lists = {"views": [X[:2], X[2:]]}, {}
    with pytest.raises(gt.GradtightError, match="one sample's or the whole batch's"):
        Rows(short, lists)
    Rows({"views": [X, X]}, lists)
    assert [view.item() for view in Rows(short, lists).take(1, 1)["views"]] == [1, 3]
