"""The same noise through the generator, now and then: a sheet of samples, and how much they differ."""

import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from gradtight.atomic import replacing
from gradtight.recipes import replicas
from gradtight.recipes.dcgan.models import NOISE_SIZE

_ROWS = 8
_SMALLEST_SHEET = 512


def validate(generator: nn.Module, sheet: Path) -> dict[str, float]:
    """`spread` is a pixel's mean standard deviation over the samples. Near 0, the generator has collapsed."""
    noise = torch.randn(_ROWS**2, NOISE_SIZE, generator=torch.Generator().manual_seed(0))
    images = generator(noise.to(next(generator.parameters()).device)).cpu()
    if replicas.rank() == 0:
        with replacing(sheet) as partial:
            _arrange(images).save(partial)
    return {"spread": float(images.std(dim=0).mean())}


def _arrange(images: Tensor) -> Image.Image:
    framed = nn.functional.pad(images, (1, 1, 1, 1), value=-0.5)
    side = _ROWS * framed.shape[-1]
    grid = framed.unflatten(0, (_ROWS, _ROWS)).permute(0, 3, 1, 4, 2).reshape(side, side, -1)
    sheet = Image.fromarray(((grid + 1) * 127.5).round().byte().squeeze(2).numpy())
    return sheet.resize((side * math.ceil(_SMALLEST_SHEET / side),) * 2, Image.Resampling.NEAREST)
