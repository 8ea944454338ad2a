"""The log-mel spectrogram that HiFi-GAN takes as input and is judged by."""

import math

import torch
from torch import Tensor, nn

from gradtight.recipes.hifigan.presets import Preset

INPUT_TOP_HZ = 8000

# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ = 1000
_KNEE_MEL = 15
_MELS_PER_LOG = 27 / math.log(6.4)


class LogMel(nn.Module):
    """Maps audio (batch, 1, samples) to (batch, bands, samples // hop), always in 32 bits or more.

    The generator's input ends at 8 kHz. With `full_band`, as in the loss, it ends at half the sample rate.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, preset: Preset, *, full_band: bool = False) -> None:
        super().__init__()
        self.size, self.hop = preset.fft_size, preset.hop
        nyquist = preset.sample_rate / 2
        top_hz = nyquist if full_band else min(nyquist, INPUT_TOP_HZ)
        self.register_buffer("window", torch.hann_window(self.size), persistent=False)
        self.register_buffer("filters", _filters(preset, top_hz).to(self.window), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            margin = (self.size - self.hop) // 2
            padded = nn.functional.pad(audio.to(self.window.dtype), (margin, margin), "reflect").squeeze(1)
            bins = padded.stft(self.size, self.hop, window=self.window, center=False, return_complex=True)
            magnitude = (bins.real.square() + bins.imag.square() + 1e-9).sqrt()
            return torch.log((self.filters @ magnitude).clamp(min=1e-5))


def _filters(preset: Preset, top_hz: float) -> Tensor:
    """Triangles of equal area, evenly spaced in mels: librosa's default, without its heavy dependencies."""
    top_mel = _KNEE_MEL + math.log(top_hz / _KNEE_HZ) * _MELS_PER_LOG
    mels = torch.linspace(0, top_mel, preset.bands + 2, dtype=torch.float64).unsqueeze(1)
    edges = _KNEE_HZ * torch.where(mels < _KNEE_MEL, mels / _KNEE_MEL, ((mels - _KNEE_MEL) / _MELS_PER_LOG).exp())
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hz = torch.fft.rfftfreq(preset.fft_size, 1 / preset.sample_rate, dtype=torch.float64)
    triangles = torch.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clamp(min=0)
    return triangles * 2 / (high - low)
