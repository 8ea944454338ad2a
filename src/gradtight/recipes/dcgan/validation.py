"""The same noise through the generator, now and then: a sheet of samples, and how much they differ."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import gradtight as gt
from gradtight.recipes.dcgan.models import NOISE_SIZE

_ROWS = 8
_SMALLEST_SHEET = 512


def validate(generator: nn.Module) -> dict[str, Any]:
    """`spread` is a pixel's mean standard deviation over the samples. Near 0, the generator has collapsed."""
    noise = torch.randn(_ROWS**2, NOISE_SIZE, generator=torch.Generator().manual_seed(0))
    images = generator(noise.to(next(generator.parameters()).device)).cpu()
    return {"spread": float(images.std(dim=0).mean()), ".png": _arrange(images)}


def _arrange(images: Tensor) -> gt.Image:
    framed = nn.functional.pad(images, (1, 1, 1, 1), value=-0.5)
    side = _ROWS * framed.shape[-1]
    grid = framed.unflatten(0, (_ROWS, _ROWS)).permute(0, 3, 1, 4, 2).reshape(side, side, -1)
    zoom = math.ceil(_SMALLEST_SHEET / side)
    return gt.Image((grid.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1) + 1) / 2)
