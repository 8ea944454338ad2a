"""The generator: transposed convolutions up to the sample rate, each followed by residual branches."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from gradtight.recipes.hifigan.presets import ISTFT_HOP, ISTFT_SIZE, Preset

SLOPE = 0.1


class Generator(nn.Sequential):
    """Maps log-mel spectrograms (batch, bands, frames) to audio (batch, 1, frames * hop)."""

    def __init__(self, preset: Preset) -> None:
        channels = preset.channels
        layers = [_convolution(preset.bands, channels, 7)]
        for rate in preset.rates:
            upsample = nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, padding=rate // 2)
            channels //= 2
            layers += [nn.LeakyReLU(SLOPE), weight_norm(upsample), _Branches(channels, preset)]
        layers.append(nn.LeakyReLU(0.01))
        if preset.istft:
            layers += [nn.ReflectionPad1d((1, 0)), _convolution(channels, ISTFT_SIZE + 2, 7), _InverseSTFT()]
        else:
            layers += [_convolution(channels, 1, 7), nn.Tanh()]
        super().__init__(*layers)


class _Branches(nn.ModuleList):
    """The mean of several residual stacks, each with its own kernel size."""

    def __init__(self, channels: int, preset: Preset) -> None:
        super().__init__(
            nn.Sequential(*(_Residual(channels, kernel, dilation, preset.paired) for dilation in dilations))
            for kernel, dilations in zip(preset.kernels, preset.dilations, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs: list[Tensor] = [branch(x) for branch in self]
        return sum(outputs[1:], outputs[0]) / len(outputs)


class _Residual(nn.Module):
    def __init__(self, channels: int, kernel: int, dilation: int, paired: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LeakyReLU(SLOPE), _convolution(channels, channels, kernel, dilation))
        if paired:
            self.layers.extend([nn.LeakyReLU(SLOPE), _convolution(channels, channels, kernel)])

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.layers(x))


class _InverseSTFT(nn.Module):
    """The head of iSTFTNet (Kaneko and others, 2022): channels are log magnitudes, then phases."""

    def forward(self, x: Tensor) -> Tensor:
        magnitude, phase = x.float().chunk(2, dim=1)  # there is no 16-bit FFT on most devices
        spectrum = torch.polar(magnitude.exp(), phase.sin())
        window = torch.hann_window(ISTFT_SIZE, device=x.device)
        return torch.istft(spectrum, ISTFT_SIZE, ISTFT_HOP, window=window).unsqueeze(1)


def _convolution(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel // 2)
    layer: nn.Module = weight_norm(nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=padding))
    return layer
