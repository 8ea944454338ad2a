"""A backward beside an Updater."""

import warnings

import pytest
import torch

import gradtight as gt
from tests.training.zoo import WIDTH, linear


@pytest.mark.parametrize(("other", "expected"), [("nothing", 0), ("backward", 1), ("once", 0), ("generator", 0)])
def test_only_gradient_that_nothing_steps_on_gets_a_warning(other, expected):
    generator, judge, x = linear(), linear(), torch.ones(2, WIDTH)
    plain, updater = torch.optim.SGD(generator.parameters()), gt.Updater(torch.optim.SGD(judge.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(50):
            if other in ("backward", "generator") or (other == "once" and not step):
                judge(generator(x)).mean().backward()
            if other == "generator" and step % 5 == 0:
                plain.step()
            updater.minimize(judge(x).square().mean())
    assert sum("a backward outside it" in str(each.message) for each in caught) == expected
