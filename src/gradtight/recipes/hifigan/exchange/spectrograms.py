"""An acoustic model's spectrograms, as `.npy` files."""

from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtight import GradtightError
from gradtight.recipes.hifigan.mel import shape_fault
from gradtight.recipes.reading import BrokenFileError, check_is_file, checksum

_FRAMES_AT_ONCE = 1 << 14


@dataclass(frozen=True, slots=True)
class Spectrogram:
    """A file of (bands, frames), with or without a batch of one."""

    path: Path
    bands: int
    frames: int
    lowest: float
    highest: float
    checksum: int

    @classmethod
    def open(cls, path: Path, bands: int) -> "Spectrogram":
        """Check the whole file."""
        array = _mapped(path)
        if array.ndim != 2:
            raise GradtightError(
                f"{path} has the shape {array.shape}, and (bands, frames) is needed, with or without a batch of one."
            )
        if fault := shape_fault(array.shape[0], array.shape[1], bands):
            raise GradtightError(f"{path} {fault}.")
        if array.dtype.kind != "f":
            raise GradtightError(f"{path} holds {array.dtype}, and a log-mel spectrogram is of floating-point numbers.")
        lowest, highest = np.inf, -np.inf
        for first in range(0, array.shape[1], _FRAMES_AT_ONCE):
            block = _in_32_bits(array[:, first : first + _FRAMES_AT_ONCE])
            if not np.isfinite(block).all():
                raise GradtightError(f"{path} is not finite: it holds NaN or infinity, as the log of zero gives.")
            lowest, highest = min(lowest, float(block.min())), max(highest, float(block.max()))
        return cls(path, bands, array.shape[1], lowest, highest, checksum(path))

    def read(self, first: int, frames: int) -> NDArray[np.float32]:
        """Those frames, with the file's quietest value after its end."""
        array = _mapped(self.path)
        if array.shape != (self.bands, self.frames):
            raise BrokenFileError(self.path, "it has changed since the start")
        stretch = _in_32_bits(array[:, first : first + frames])
        return np.pad(stretch, ((0, 0), (0, frames - stretch.shape[1])), constant_values=self.lowest)


def is_spectrogram(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _mapped(path: Path) -> NDArray[Any]:
    """Mapping takes no memory, and never unpickles."""
    check_is_file(path)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise BrokenFileError(path, error.strerror) from None
    except (ValueError, OverflowError, SyntaxError, TokenError):
        raise BrokenFileError(path, "it is cut off, or is no array of numbers from numpy.save") from None
    return array[0] if array.ndim == 3 and len(array) == 1 else array


def _in_32_bits(array: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.array(array, np.float32, order="C")
