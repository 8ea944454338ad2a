import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from gradtight.recipes.hifigan.convolutions import TiledConv1d
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.presets import PRESETS


def size(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("name", "published"), [("v1", 13_936_130), ("v2", 928_514), ("v3", 1_464_322), ("istft", 13_262_244)]
)
def test_generators_have_the_published_size_and_256_samples_a_frame(name, published):
    generator = Generator(PRESETS[name])
    assert size(generator) == published
    assert generator(torch.randn(2, 80, 3)).shape == (2, 1, 3 * 256)


def test_discriminators_have_the_published_size():
    discriminators = Discriminators(PRESETS["v1"])
    assert (size(discriminators.periods), size(discriminators.scales)) == (41_105_770, 29_618_821)


def test_a_period_discriminator_is_the_papers_two_dimensional_one():
    torch.manual_seed(0)
    judge = Discriminators(replace(PRESETS["tiny"], periods=(7,)), fast=False).periods[0]
    audio = torch.randn(2, 1, 1000)

    x = nn.functional.pad(audio, (0, 1), "reflect").view(2, 1, 143, 7)
    for layer, stride in zip(judge.layers, (3, 3, 3, 3, 1), strict=True):
        x = nn.functional.conv2d(x, layer.weight[..., None], layer.bias, (stride, 1), (2, 0))
        x = nn.functional.leaky_relu(x, 0.1)
    scores = nn.functional.conv2d(x, judge.head.weight[..., None], judge.head.bias, padding=(1, 0))

    torch.testing.assert_close(judge(audio)[-1], scores.mT.flatten(1))


@pytest.mark.parametrize("joined", [False, True])
def test_the_fast_discriminators_are_the_plain_ones_to_rounding(joined):
    torch.manual_seed(0)
    preset = replace(PRESETS["v2"], periods=(3,), scales=2, discriminator_width=0.5)
    plain, fast = (Discriminators(preset, fast=fast).double() for fast in (False, True))
    fast.load_state_dict(copy.deepcopy(plain.state_dict()))
    real, fake = torch.randn(2, 2, 1, 200, dtype=torch.float64)

    def results(discriminators):
        of_real, of_fake = discriminators(real, fake, joined=joined)
        maps = [one for judged in of_real + of_fake for one in judged]
        gradients = torch.autograd.grad(sum(one.sin().mean() for one in maps), discriminators.parameters())
        return maps, gradients, list(discriminators.buffers())

    assert sum(isinstance(layer, TiledConv1d) for layer in fast.modules()) == 13
    torch.testing.assert_close(results(fast), results(plain), rtol=1e-9, atol=1e-12)
