"""Image files of any size and mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from gradtight.recipes.files import BrokenFileError, readable

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm")


class ImageFiles:
    """The readable ones of `paths`. `side` is the largest square that any of them holds."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths: list[Path] = []
        self.side, self.colour = 0, False
        for path, side, colour in readable(paths, _inspect):
            self.paths.append(path)
            self.side, self.colour = max(self.side, side), self.colour or colour

    def __len__(self) -> int:
        return len(self.paths)

    def image(self, index: int, size: int) -> Image.Image:
        """The picture as a viewer shows it, in 8 bits. It need be no sharper than `size` asks."""
        with _opened(self.paths[index]) as stored:
            stored.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a fraction of its size
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
                image = image.convert("I").point(lambda value: value / 257 + 0.5)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")


def _inspect(path: Path) -> tuple[Path, int, bool]:
    with _opened(path) as image:
        if image.mode == "F":
            raise BrokenFileError(path, "floating-point pixels have no known range")
        image.verify()
        return path, min(image.size), Image.getmodebase(image.mode) != "L"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError:
        raise BrokenFileError(path, "format not recognised") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BrokenFileError(path, error) from None
