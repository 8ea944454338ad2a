"""The Lightning example ends with the bits of its algorithm written as a plain torch loop."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.optim import Adam

from examples import lightning_updater
from tests.examples.test_plain_loops import STEPS, backward, start, step, weights
from tests.training.runs import assert_same


def plain(batches, G, D):
    opt_d, opt_g = (Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (D, G))
    norms = []
    for real in batches:
        fake = G(torch.randn_like(real))
        backward(opt_d, F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean())
        norms.append(torch.nn.utils.clip_grad_norm_(D.parameters(), 1.0))
        opt_d.step()
        opt_d.zero_grad()
        step(opt_g, F.softplus(-D(fake)).mean())
    assert max(norms) > 1


@pytest.mark.filterwarnings("error::gradtight.errors.GradtightWarning")
def test_it_equals_its_plain_loop():
    expected, loader = start(lightning_updater)
    plain(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), STEPS), **expected)
    actual, loader = start(lightning_updater)
    lightning_updater.train(loader, STEPS, **actual)
    assert_same(weights(actual), weights(expected))


def test_it_runs(capsys):
    lightning_updater.main(steps=6)
    last = capsys.readouterr().out.splitlines()[-1]
    assert "the samples are" in last and "nan" not in last
