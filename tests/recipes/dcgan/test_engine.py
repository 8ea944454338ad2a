import pytest
import torch
from torch import nn

from gradtight.recipes.dcgan.engine import build_engine
from gradtight.recipes.dcgan.models import Discriminator, Generator


def test_the_networks_have_the_published_size():
    sizes = [sum(parameter.numel() for parameter in net.parameters()) for net in (Generator(), Discriminator())]
    assert sizes == [3_576_704, 2_765_568]


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_the_networks_fit_each_other(size):
    images = Generator(size, 3, width=2)(torch.randn(2, 100))
    assert images.shape == (2, 3, size, size)
    assert Discriminator(size, 3, width=2)(images).shape == (2,)


def networks():
    torch.manual_seed(0)
    return Generator(16, 1, 4), Discriminator(16, 1, 4)


def test_the_engine_ends_on_the_weights_of_the_usual_loop():
    G, D = networks()
    batches = [{"image": torch.rand(4, 1, 16, 16), "noise": torch.randn(4, 100)} for _ in range(3)]
    opt_g, opt_d = (torch.optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (G, D))
    entropy, ones, zeros = nn.BCELoss(), torch.ones(4), torch.zeros(4)
    for batch in batches:
        fake = G(batch["noise"])
        opt_d.zero_grad()
        entropy(D(batch["image"]).sigmoid(), ones).backward()
        entropy(D(fake.detach()).sigmoid(), zeros).backward()
        opt_d.step()
        opt_g.zero_grad()
        entropy(D(fake).sigmoid(), ones).backward()
        opt_g.step()

    ours = networks()
    engine = build_engine(*ours)
    for batch in batches:
        engine.step(batch)

    torch.testing.assert_close([net.state_dict() for net in ours], [G.state_dict(), D.state_dict()])
