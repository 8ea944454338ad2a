"""Faster ways for a CPU to compute the discriminators' heavy layers.

Each equals `nn.Conv1d` to rounding, given an odd kernel, `padding=kernel // 2`, a bias and no dilation. Every step
is an ordinary torch operation, so gradients of any order come from autograd.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# A larger share of the batch at once falls out of the processor's cache, and takes twice as long.
_ELEMENTS_AT_ONCE = 1 << 20


def fastest(inputs: int, kernel: int, stride: int) -> type[nn.Conv1d]:
    """The class for a layer, as measured on the paper's sizes. In narrow layers rearranging costs too much."""
    if kernel > 5:
        return TiledConv1d if inputs >= 64 else nn.Conv1d
    if inputs < 512:
        return nn.Conv1d
    if stride == 1:
        return TiledConv1d
    # On one EPYC with AVX-512 the matrix product took 1.4 times as long as torch's convolution. The choice follows the
    # capability and never a timing, so that a resumed run rounds as it did before.
    return JoinedConv1d if torch.backends.cpu.get_cpu_capability() == "AVX512" else UnfoldedConv1d


def _best_left_to_torch(input: Tensor) -> bool:
    """GPU libraries choose among such algorithms themselves, and 16 bits are too few for the transforms."""
    return not input.is_cpu or torch.is_autocast_enabled("cpu")


class UnfoldedConv1d(nn.Conv1d):
    """One matrix product for the whole batch, where torch's kernel is slow on many short rows. Not for groups."""

    def forward(self, input: Tensor) -> Tensor:
        if _best_left_to_torch(input):
            return super().forward(input)
        (kernel,), (stride,) = self.kernel_size, self.stride
        windows = nn.functional.pad(input, (kernel // 2, kernel // 2)).unfold(2, kernel, stride)
        return nn.functional.linear(windows.transpose(1, 2).flatten(2), self.weight.flatten(1), self.bias).mT


class JoinedConv1d(nn.Conv1d):
    """Torch's own kernel on one long row, made of the batch's short ones with zeros between them."""

    def forward(self, input: Tensor) -> Tensor:
        if _best_left_to_torch(input):
            return super().forward(input)
        (batch, _, samples), (kernel,), (stride,) = input.shape, self.kernel_size, self.stride
        spacing = math.ceil((samples + kernel // 2) / stride) * stride
        row = nn.functional.pad(input.transpose(0, 1), (0, spacing - samples)).flatten(1)
        output = super().forward(row.unsqueeze(0)).view(self.out_channels, batch, -1)
        return output[..., : math.ceil(samples / stride)].transpose(0, 1)


class TiledConv1d(nn.Conv1d):
    """Fewer multiplications, by cutting the signal into overlapping tiles.

    Tiles and kernels go through a linear transform after which convolving is multiplying point by point, so that
    summing over channels is one batched matrix product.
    """

    keeps_kernels = False
    kernels: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if _best_left_to_torch(input):
            return super().forward(input)
        taps = math.ceil(self.kernel_size[0] / self.stride[0])
        # Longer tiles need fewer products, but make the transformed kernels larger.
        transforms = _toom_cook(taps, outputs=3) if taps <= 5 else _fourier(taps, outputs=16 if taps <= 16 else 32)
        transforms = _Transforms(*(matrix.to(input.dtype) for matrix in transforms))
        kernels = self._transformed_kernels(transforms.kernel) if self.kernels is None else self.kernels
        if self.keeps_kernels:
            self.kernels = kernels
        # Each part reads all the kernels, so a part is never smaller than they are.
        rows = math.ceil(max(_ELEMENTS_AT_ONCE, kernels.numel()) / input[0].numel())
        return torch.cat([self._convolve(part, kernels, transforms) for part in input.split(rows)])

    def _transformed_kernels(self, transform: Tensor) -> Tensor:
        """(points * groups, outputs of a group, inputs of a group * stride)."""
        (points, taps), (stride,) = transform.shape, self.stride
        weight = self.weight
        if stride > 1:  # A stride becomes that many channels, each with every stride-th tap.
            weight = nn.functional.pad(weight, (0, -weight.shape[2] % stride)).unflatten(2, (taps, stride)).mT
        kernels = transform @ weight.reshape(-1, taps).T
        return kernels.view(points * self.groups, self.out_channels // self.groups, -1)

    def _convolve(self, signal: Tensor, kernels: Tensor, transforms: "_Transforms") -> Tensor:
        (batch, _, samples), (stride,), left = signal.shape, self.stride, self.kernel_size[0] // 2
        (points, span), step = transforms.tile.shape, len(transforms.output)
        length = math.ceil(samples / stride)
        count = math.ceil(length / step)

        padded = nn.functional.pad(signal, (left, ((count - 1) * step + span) * stride - left - samples))
        tiles = padded.unfold(2, span * stride, step * stride).unflatten(3, (span, stride))
        tiles = transforms.tile @ tiles.permute(1, 4, 0, 2, 3).reshape(-1, span).T
        products = kernels @ tiles.view(len(kernels), -1, batch * count)
        output: Tensor = (products.view(points, -1).T @ transforms.output.T).view(self.out_channels, batch, -1)
        assert self.bias is not None
        return output[..., :length].transpose(0, 1) + self.bias.unsqueeze(1)


@contextmanager
def same_weights(network: nn.Module) -> Iterator[None]:
    """Within the block the weights do not change, so each layer normalises and transforms them once."""
    tiled = [layer for layer in network.modules() if isinstance(layer, TiledConv1d)]
    try:
        for layer in tiled:
            layer.keeps_kernels = True
        with parametrize.cached():
            yield
    finally:
        for layer in tiled:
            layer.keeps_kernels, layer.kernels = False, None


class _Transforms(NamedTuple):
    """Matrices with which `output @ ((kernel @ w) * (tile @ x))` slides the taps `w` along the tile `x`."""

    tile: Tensor
    kernel: Tensor
    output: Tensor


@cache
def _toom_cook(taps: int, outputs: int) -> _Transforms:
    """Winograd's minimal filtering: polynomials multiply by their values at a few points and infinity."""
    span = outputs + taps - 1
    points = torch.tensor([0, 1, -1, 2, -2, 0.5][: span - 1], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])

    return _Transforms(evaluation(span).inverse().T, evaluation(taps), evaluation(outputs).T)


@cache
def _fourier(taps: int, outputs: int) -> _Transforms:
    """The discrete Fourier transform, with Gauss's three real products in place of each complex one."""
    span = 2 * math.ceil((outputs + taps - 1) / 2)
    steps = torch.arange(span, dtype=torch.float64)
    angles = torch.outer(steps[1 : span // 2], steps) * (2 * math.pi / span)
    cos, sin = angles.cos(), angles.sin()
    real_bins = torch.stack([torch.ones_like(steps), (-1) ** steps])
    tile = torch.cat([real_bins, cos, sin, cos + sin])
    kernel = torch.cat([real_bins, cos, sin, cos - sin])
    output = torch.cat([real_bins / 2, cos - sin, cos + sin, sin]) * (2 / span)
    return _Transforms(tile, kernel[:, :taps], output[:, : span - taps + 1].T)
