"""The multi-period and multi-scale discriminators, as one module."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from gradtight.recipes import cuda
from gradtight.recipes.hifigan.convolutions import fastest, same_weights
from gradtight.recipes.hifigan.presets import SLOPE, Preset

# One discriminator's view of some audio: the output of every layer, with the scores last.
Maps = list[Tensor]

# Channels, kernel, stride and groups of each layer before the head.
_PERIOD_LAYERS = ((32, 5, 3, 1), (128, 5, 3, 1), (512, 5, 3, 1), (1024, 5, 3, 1), (1024, 5, 1, 1))
_SCALE_LAYERS = (
    (128, 15, 1, 1),
    (128, 41, 2, 4),
    (256, 41, 2, 16),
    (512, 41, 4, 16),
    (1024, 41, 4, 16),
    (1024, 41, 1, 16),
    (1024, 5, 1, 1),
)
_SMALLEST_GROUP = 8  # narrow presets have fewer groups, not ever thinner ones


class Discriminators(nn.Module):
    """Judges real and generated audio, each (batch, 1, samples), and returns a list of `Maps` for each.

    `fast=False` does every operation as the paper's code does. It has the same weights and, to rounding,
    the same results. With `streams`, a GPU runs the discriminators side by side.
    """

    def __init__(self, preset: Preset, *, fast: bool = True, streams: bool = False) -> None:
        super().__init__()
        width = preset.discriminator_width
        self.fast, self.streams = fast, streams
        self.periods = nn.ModuleList(
            _Discriminator(_Fold(period), _PERIOD_LAYERS, width, fast) for period in preset.periods
        )
        self.scales = nn.ModuleList(
            _Discriminator(_pools(scale), _SCALE_LAYERS, width, fast, spectral=scale == 0)
            for scale in range(preset.scales)
        )

    def forward(self, real: Tensor, fake: Tensor, *, joined: bool = False) -> tuple[list[Maps], list[Maps]]:
        """`joined` passes both as one batch, which pays when the backward pass needs both."""
        jobs = [partial(self._judge, one, real, fake, joined) for one in (*self.periods, *self.scales)]
        pairs = cuda.side_by_side(jobs, [real, fake]) if self.streams and real.is_cuda else [job() for job in jobs]
        return [maps for maps, _ in pairs], [maps for _, maps in pairs]

    def _judge(self, one: nn.Module, real: Tensor, fake: Tensor, joined: bool) -> tuple[Maps, Maps]:
        # Spectral norm refines its estimate at each call, so there the two must see different weights.
        if not self.fast or one.spectral:
            return one(real), one(fake)
        if joined:
            halves = [both.chunk(2) for both in one(torch.cat([real, fake]))]
            return [first for first, _ in halves], [second for _, second in halves]
        with same_weights(one):
            return one(real), one(fake)


class _Discriminator(nn.Module):
    def __init__(
        self,
        view: nn.Module,
        layers: Sequence[Sequence[int]],
        width: float,
        fast: bool,
        spectral: bool = False,
    ) -> None:
        super().__init__()
        norm = spectral_norm if spectral else weight_norm
        self.spectral = spectral
        self.view = view
        self.layers = nn.ModuleList()
        inputs = 1
        for channels, kernel, stride, groups in layers:
            outputs = round(channels * width)
            groups = min(groups, max(1, inputs // _SMALLEST_GROUP))
            kind = fastest(inputs, kernel, stride) if fast else nn.Conv1d
            self.layers.append(norm(kind(inputs, outputs, kernel, stride, kernel // 2, groups=groups)))
            inputs = outputs
        self.head = norm(nn.Conv1d(inputs, 1, 3, padding=1))

    def forward(self, audio: Tensor) -> Maps:
        x = self.view(audio)
        maps = []
        for layer in self.layers:
            x = nn.functional.leaky_relu(layer(x), SLOPE)
            maps.append(x)
        return [*maps, self.head(x).view(len(audio), -1)]


class _Fold(nn.Module):
    """Makes each of the `period` interleaved signals a row of the batch.

    Convolving those rows is the paper's (5, 1) convolution of the audio laid out in `period` columns.
    """

    def __init__(self, period: int) -> None:
        super().__init__()
        self.period = period

    def forward(self, audio: Tensor) -> Tensor:
        padded = nn.functional.pad(audio, (0, -audio.shape[2] % self.period), "reflect")
        return padded.reshape(len(audio), -1, self.period).mT.flatten(0, 1).unsqueeze(1)


def _pools(count: int) -> nn.Module:
    return nn.Sequential(*(nn.AvgPool1d(4, 2, padding=2) for _ in range(count)))
