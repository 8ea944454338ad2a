"""The sizes of each HiFi-GAN. This file does not import torch, so the command line can list them."""

from dataclasses import dataclass, replace
from math import ceil, prod

ISTFT_SIZE = 16
ISTFT_HOP = 4
SAMPLE_RATES = range(4000, 192_001)
SLOPE = 0.1
INPUT_TOP_HZ = 8000
# How a recording becomes the generator's input: as in the official code, as in SpeechT5, or in a way that we cannot.
MEL_KINDS = ("hifigan", "speecht5", "unknown")

_DISCRIMINATOR_FIELDS = ("periods", "scales", "discriminator_width")
_TRAINING_FIELDS = ("segment", "batch_size", "learning_rate", "betas", "decay", "steps", "validate_every")


@dataclass(frozen=True)
class Preset:
    """The defaults are V1's."""

    channels: int = 512
    rates: tuple[int, ...] = (8, 8, 2, 2)
    rate_kernels: tuple[int, ...] | None = None  # twice the rates
    kernels: tuple[int, ...] = (3, 7, 11)
    dilations: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    paired: bool = True  # a plain convolution follows each dilated one
    istft: bool = False
    slope: float = SLOPE
    normalised: bool = False  # the generator first takes a mean from each band, and divides by a scale

    periods: tuple[int, ...] = (2, 3, 5, 7, 11)
    scales: int = 3
    discriminator_width: float = 1.0  # a share of the paper's channels

    sample_rate: int = 22_050
    fft_size: int = 1024
    window_size: int | None = None  # the FFT's
    bands: int = 80
    low_hz: float = 0
    input_top_hz: float | None = None  # INPUT_TOP_HZ, or half the sample rate if that is less
    loss_top_hz: float | None = None  # half the sample rate
    mel: str = "hifigan"

    segment: int = 8192
    batch_size: int = 16
    learning_rate: float = 2e-4
    betas: tuple[float, float] = (0.8, 0.99)
    decay: float = 0.999  # of the learning rate, each epoch
    steps: int = 500_000
    validate_every: int = 1000

    @property
    def hop(self) -> int:
        """Samples of audio for each frame of the spectrogram."""
        return prod(self.rates) * (ISTFT_HOP if self.istft else 1)

    @property
    def upsample_kernels(self) -> tuple[int, ...]:
        return self.rate_kernels or tuple(2 * rate for rate in self.rates)

    @property
    def window(self) -> int:
        return self.window_size or self.fft_size

    @property
    def top_hz(self) -> float:
        return self.input_top_hz or min(self.sample_rate / 2, INPUT_TOP_HZ)

    @property
    def whole_segment(self) -> int:
        return self.whole_frames(self.segment)

    def whole_frames(self, samples: int) -> int:
        """`samples`, raised to the end of a frame and to at least one FFT."""
        return ceil(max(samples, self.fft_size) / self.hop) * self.hop

    def trained_as(self, other: "Preset") -> "Preset":
        """This generator and spectrogram, with the discriminators and training settings of `other`."""
        return replace(self, **{name: getattr(other, name) for name in _DISCRIMINATOR_FIELDS + _TRAINING_FIELDS})

    def has_discriminators_of(self, other: "Preset") -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in _DISCRIMINATOR_FIELDS)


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
