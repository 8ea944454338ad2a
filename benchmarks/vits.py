"""What VITS puts ahead of its vocoder, at a small width: hundreds of tensors, and little work for each."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

_WIDTH = 16


class _WaveNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, layers: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(inputs, _WIDTH, 1), nn.Conv1d(_WIDTH, outputs, 1)
        self.gates = nn.ModuleList(weight_norm(nn.Conv1d(_WIDTH, 2 * _WIDTH, 5, padding=2)) for _ in range(layers))
        self.mixes = nn.ModuleList(weight_norm(nn.Conv1d(_WIDTH, _WIDTH, 1)) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for gate, mix in zip(self.gates, self.mixes, strict=True):
            signal, opening = gate(x).chunk(2, 1)
            x = x + mix(signal.tanh() * opening.sigmoid())
        output: Tensor = self.last(x)
        return output


class Latent(nn.Module):
    """A posterior over the spectrogram, a flow, and a prior over text that is already aligned."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(_WIDTH, 2, 4 * _WIDTH, dropout=0, batch_first=True) for _ in range(6))
        self.prior = nn.Sequential(nn.Linear(channels, _WIDTH), *layers, nn.Linear(_WIDTH, 2 * channels))
        self.posterior = _WaveNet(channels, 2 * channels, layers=16)
        self.flow = nn.ModuleList(_WaveNet(channels // 2, channels // 2, layers=4) for _ in range(4))

    def forward(self, mel: Tensor, text: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and its divergence from the prior."""
        mean, log_scale = self.posterior(mel).chunk(2, 1)
        latent = flowed = mean + noise * log_scale.exp()
        for coupling in self.flow:
            kept, shifted = flowed.chunk(2, 1)
            flowed = torch.cat([shifted + coupling(kept), kept], 1)
        prior_mean, prior_log_scale = self.prior(text.mT).mT.chunk(2, 1)
        distance = (flowed - prior_mean).square() * (-2 * prior_log_scale).exp()
        return latent, (prior_log_scale - log_scale - 0.5 + 0.5 * distance).mean()
