"""A folder of images as training examples."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradtight import GradtightError
from gradtight.recipes import files
from gradtight.recipes.dcgan import idx, images
from gradtight.recipes.dcgan.models import NOISE_SIZE
from gradtight.recipes.loader import Example

# A small folder is drawn from again and again, and one large PNG takes seconds. This many take at most 64 MB.
_SQUARES_KEPT = 1024


class Pictures:
    """The middle square of each image, between -1 and 1, with the noise for one fake beside it.

    The noise is part of the data so that it is the same for any number of ranks or microbatches.
    """

    def __init__(self, folder: Path, size: int | None = None) -> None:
        paths = files.find(folder)
        pictures = images.IMAGES.among(paths)
        packed = idx.among([path for path in paths if path.suffix.lower() not in images.IMAGES.suffixes])
        if packed and pictures:
            # One preview beside MNIST would turn the model to colour and double its size.
            raise GradtightError(
                f"{folder} holds both IDX files ({packed[0]}) and other images ({pictures[0]}), and it is unclear "
                "which are meant: give --data a folder with one kind only."
            )
        self.files = idx.IdxFiles(packed) if packed else images.ImageFiles(pictures)
        if not self.files:
            raise GradtightError(f"{folder} holds no readable images (such as PNG or JPEG) or IDX files.")
        self.size = size or (32 if self.files.side <= 32 else 64)
        self.channels = 3 if self.files.colour else 1
        self._square = lru_cache(_SQUARES_KEPT)(self._decode)

    def __len__(self) -> int:
        return len(self.files)

    def draw(self, index: int, random: np.random.Generator) -> Example:
        pixels = np.atleast_3d(np.asarray(self._square(index), np.float32)).transpose(2, 0, 1)
        return {"image": pixels / 127.5 - 1, "noise": random.standard_normal(NOISE_SIZE, np.float32)}

    def _decode(self, index: int) -> Image.Image:
        image = self.files.image(index, self.size).convert("RGB" if self.files.colour else "L")
        return ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC)
