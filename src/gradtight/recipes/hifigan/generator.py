"""The generator: transposed convolutions up to the sample rate, each followed by residual branches."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from gradtight.recipes.hifigan.presets import ISTFT_HOP, ISTFT_SIZE, Preset

_OUTER_KERNEL = 7


class Generator(nn.Sequential):
    """Maps log-mel spectrograms (batch, bands, frames) to audio (batch, 1, frames * hop)."""

    mean: Tensor
    scale: Tensor

    def __init__(self, preset: Preset) -> None:
        channels = preset.channels
        layers = [_convolution(preset.bands, channels, _OUTER_KERNEL)]
        for rate, kernel in zip(preset.rates, preset.upsample_kernels, strict=True):
            upsample = nn.ConvTranspose1d(channels, channels // 2, kernel, rate, padding=(kernel - rate) // 2)
            channels //= 2
            layers += [nn.LeakyReLU(preset.slope), weight_norm(upsample), _Branches(channels, preset)]
        layers.append(nn.LeakyReLU(0.01))
        if preset.istft:
            layers += [
                nn.ReflectionPad1d((1, 0)),
                _convolution(channels, ISTFT_SIZE + 2, _OUTER_KERNEL),
                _InverseSTFT(),
            ]
        else:
            layers += [_convolution(channels, 1, _OUTER_KERNEL), nn.Tanh()]
        super().__init__(*layers)
        self.hop, self.normalised = preset.hop, preset.normalised
        if preset.normalised:
            self.register_buffer("mean", torch.zeros(preset.bands))
            self.register_buffer("scale", torch.ones(preset.bands))

    def forward(self, input: Tensor) -> Tensor:
        if self.normalised:
            input = (input - self.mean.unsqueeze(1)) / self.scale.unsqueeze(1)
        audio: Tensor = super().forward(input)
        # A kernel that is longer than its rate by an odd number leaves a few samples over at the end.
        return audio[..., : input.shape[-1] * self.hop]


def reach(preset: Preset) -> int:
    """At least as many frames as the generator looks to either side."""
    branches = zip(preset.kernels, preset.dilations, strict=True)
    branch = max(kernel // 2 * (sum(dilations) + preset.paired * len(dilations)) for kernel, dilations in branches)
    frames, samples_a_frame = float(_OUTER_KERNEL // 2), 1
    for rate, kernel in zip(preset.rates, preset.upsample_kernels, strict=True):
        samples_a_frame *= rate
        frames += (kernel + branch) / samples_a_frame
    return math.ceil(frames + (_OUTER_KERNEL + ISTFT_SIZE // ISTFT_HOP) / samples_a_frame)


class _Branches(nn.ModuleList):
    """The mean of several residual stacks, each with its own kernel size."""

    def __init__(self, channels: int, preset: Preset) -> None:
        super().__init__(
            nn.Sequential(*(_Residual(channels, kernel, dilation, preset) for dilation in dilations))
            for kernel, dilations in zip(preset.kernels, preset.dilations, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs: list[Tensor] = [branch(x) for branch in self]
        return sum(outputs[1:], outputs[0]) / len(outputs)


class _Residual(nn.Module):
    def __init__(self, channels: int, kernel: int, dilation: int, preset: Preset) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LeakyReLU(preset.slope), _convolution(channels, channels, kernel, dilation))
        if preset.paired:
            self.layers.extend([nn.LeakyReLU(preset.slope), _convolution(channels, channels, kernel)])

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.layers(x))


class _InverseSTFT(nn.Module):
    """The head of iSTFTNet (Kaneko and others, 2022): channels are log magnitudes, then phases."""

    def forward(self, x: Tensor) -> Tensor:
        magnitude, phase = x.float().chunk(2, dim=1)  # there is no 16-bit FFT on most devices
        spectrum = torch.polar(magnitude.exp(), phase.sin())
        window = torch.hann_window(ISTFT_SIZE, device=x.device)
        if x.is_cuda:
            return overlap_add(spectrum, window)
        return torch.istft(spectrum, ISTFT_SIZE, ISTFT_HOP, window=window).unsqueeze(1)


def overlap_add(spectrum: Tensor, window: Tensor) -> Tensor:
    """`torch.istft` without its check of the window, which waits for the device and so cannot be captured."""
    count, window = spectrum.shape[2], window.unsqueeze(1)

    def summed(frames: Tensor) -> Tensor:
        length = ISTFT_SIZE + ISTFT_HOP * (count - 1)
        signal = nn.functional.fold(frames, (1, length), (1, ISTFT_SIZE), stride=(1, ISTFT_HOP))
        return signal[:, :, 0, ISTFT_SIZE // 2 : -ISTFT_SIZE // 2]

    return summed(torch.fft.irfft(spectrum, ISTFT_SIZE, dim=1) * window) / summed(window.square().expand(1, -1, count))


def _convolution(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel // 2)
    layer: nn.Module = weight_norm(nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=padding))
    return layer
