"""The log-mel spectrogram that HiFi-GAN takes as input and is judged by."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradtight.recipes.hifigan.presets import Preset

# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ = 1000
_KNEE_MEL = 15
_MELS_PER_LOG = 27 / math.log(6.4)


class LogMel(nn.Module):
    """Maps audio (batch, 1, samples) to (batch, bands, samples // hop), always in 32 bits or more.

    That is the generator's input. With `full_band` it is the loss's, which usually ends at half the sample rate.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, preset: Preset, *, full_band: bool = False) -> None:
        super().__init__()
        self.size, self.hop = preset.fft_size, preset.hop
        self.as_speecht5 = preset.mel == "speecht5" and not full_band
        top_hz = (preset.loss_top_hz or preset.sample_rate / 2) if full_band else preset.top_hz
        self.register_buffer("window", torch.hann_window(preset.window), persistent=False)
        self.register_buffer("filters", _filters(preset, top_hz).to(self.window), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            # SpeechT5 centres a window on the start of its frame, and HiFi-GAN on the middle.
            left = self.size // 2 if self.as_speecht5 else (self.size - self.hop) // 2
            margins = left, self.size - self.hop - left
            padded = nn.functional.pad(audio.to(self.window.dtype), margins, "reflect").squeeze(1)
            bins = padded.stft(self.size, self.hop, len(self.window), self.window, center=False, return_complex=True)
            if self.as_speecht5:
                return torch.log10((self.filters @ bins.abs()).clamp(min=1e-10))
            magnitude = (bins.real.square() + bins.imag.square() + 1e-9).sqrt()
            return torch.log((self.filters @ magnitude).clamp(min=1e-5))


def whole_frames(audio: NDArray[np.float32], preset: Preset) -> Tensor:
    """The samples as a batch of one, with silence up to the end of a frame and at least one window."""
    return torch.from_numpy(np.pad(audio, (0, preset.whole_frames(len(audio)) - len(audio)))).view(1, 1, -1)


def shape_fault(rows: int, columns: int, bands: int) -> str | None:
    """Why a model of that many bands cannot take a spectrogram, as the rest of a sentence about it."""
    if rows == bands:
        return None if columns else "has no frames"
    if columns == bands:
        return f"is transposed: it is ({rows}, {columns}), and ({bands} bands, frames) is needed, so swap those axes"
    return f"has {rows} bands, being ({rows}, {columns}), and this model takes {bands} bands"


def _mel(hz: float) -> float:
    return hz / _KNEE_HZ * _KNEE_MEL if hz < _KNEE_HZ else _KNEE_MEL + math.log(hz / _KNEE_HZ) * _MELS_PER_LOG


def _filters(preset: Preset, top_hz: float) -> Tensor:
    """Triangles of equal area, evenly spaced in mels: librosa's default, without its heavy dependencies."""
    mels = torch.linspace(_mel(preset.low_hz), _mel(top_hz), preset.bands + 2, dtype=torch.float64).unsqueeze(1)
    edges = _KNEE_HZ * torch.where(mels < _KNEE_MEL, mels / _KNEE_MEL, ((mels - _KNEE_MEL) / _MELS_PER_LOG).exp())
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hz = torch.fft.rfftfreq(preset.fft_size, 1 / preset.sample_rate, dtype=torch.float64)
    triangles = torch.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clamp(min=0)
    return triangles * 2 / (high - low)
