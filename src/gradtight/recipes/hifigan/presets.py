"""The sizes of each HiFi-GAN. This file does not import torch, so the command line can list them."""

from dataclasses import dataclass
from math import prod

ISTFT_SIZE = 16
ISTFT_HOP = 4
SAMPLE_RATES = range(4000, 192_001)


@dataclass(frozen=True)
class Preset:
    """The defaults are V1's."""

    channels: int = 512
    rates: tuple[int, ...] = (8, 8, 2, 2)
    kernels: tuple[int, ...] = (3, 7, 11)
    dilations: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    paired: bool = True  # a plain convolution follows each dilated one
    istft: bool = False

    periods: tuple[int, ...] = (2, 3, 5, 7, 11)
    scales: int = 3
    discriminator_width: float = 1.0  # a share of the paper's channels

    sample_rate: int = 22_050
    fft_size: int = 1024
    bands: int = 80

    segment: int = 8192
    batch_size: int = 16
    learning_rate: float = 2e-4
    steps: int = 500_000
    validate_every: int = 1000

    @property
    def hop(self) -> int:
        """Samples of audio for each frame of the spectrogram."""
        return prod(self.rates) * (ISTFT_HOP if self.istft else 1)


PRESETS = {
    "v1": Preset(),
    "v2": Preset(channels=128),
    "v3": Preset(channels=256, rates=(8, 8, 4), kernels=(3, 5, 7), dilations=((1, 2), (2, 6), (3, 12)), paired=False),
    "istft": Preset(rates=(8, 8), istft=True),
    "tiny": Preset(
        channels=96,
        rates=(4, 4, 4),
        kernels=(3, 7),
        dilations=((1, 3), (1, 3)),
        paired=False,
        periods=(2, 3, 5),
        scales=2,
        discriminator_width=1 / 16,
        sample_rate=8000,
        fft_size=256,
        bands=40,
        segment=2048,
        batch_size=8,
        learning_rate=1e-3,
        steps=600,
        validate_every=100,
    ),
}
