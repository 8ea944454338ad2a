"""The two networks. With their defaults they are the paper's, for 64 by 64 colour images."""

from itertools import pairwise

from torch import nn

NOISE_SIZE = 100


class Generator(nn.Sequential):
    """Maps noise (batch, 100) to images (batch, channels, size, size) between -1 and 1."""

    def __init__(self, size: int = 64, channels: int = 3, width: int = 64) -> None:
        widths = _widths(size, width)[::-1]
        layers: list[nn.Module] = [nn.Unflatten(1, (NOISE_SIZE, 1, 1))]
        for depth, (inputs, outputs) in enumerate(pairwise([NOISE_SIZE, *widths])):
            stride, padding = (2, 1) if depth else (1, 0)
            grow = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
            layers += [grow, nn.BatchNorm2d(outputs), nn.ReLU()]
        super().__init__(*layers, nn.ConvTranspose2d(width, channels, 4, 2, 1, bias=False), nn.Tanh())
        self.apply(_initialise)


class Discriminator(nn.Sequential):
    """Maps images to one logit each, high for those that it takes to be real."""

    def __init__(self, size: int = 64, channels: int = 3, width: int = 64) -> None:
        widths = _widths(size, width)
        layers: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
        for inputs, outputs in pairwise(widths):
            shrink = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
            layers += [shrink, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]
        super().__init__(*layers, nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Flatten(0))
        self.apply(_initialise)


def _widths(size: int, width: int) -> list[int]:
    """Channels double each time that the image is halved, down to 4 by 4."""
    return [width << depth for depth in range(size.bit_length() - 3)]


def _initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, 0, 0.02)
    elif isinstance(layer, nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1, 0.02)
