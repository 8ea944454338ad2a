"""Reading any stretch of a recording, as mono at any rate, without loading the rest."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from gradtight.recipes.files import BrokenFileError

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".aif", ".aiff")  # not MP3, in which seeking is inexact
_FILTER_MARGIN_S = 0.05  # more than the resampler's filter reaches


@dataclass(frozen=True, slots=True)
class Recording:
    """A sound file, seen as `length` samples at `rate`."""

    path: Path
    rate: int
    length: int

    @classmethod
    def open(cls, path: Path, rate: int) -> "Recording":
        with _opened(path) as sound:
            if not sound.frames:
                raise BrokenFileError(path, "it is empty")
            sound.seek(-1, soundfile.SEEK_END)  # fails if a compressed file was cut short
            return cls(path, rate, math.ceil(sound.frames * rate / sound.samplerate))

    def read(self, start: int, length: int) -> NDArray[np.float32]:
        """That stretch of what resampling the whole file would give, with silence after its end."""
        with _opened(self.path) as sound:
            # Reading must begin at an instant where both rates have a sample.
            grid = self.rate // math.gcd(self.rate, sound.samplerate)
            margin = math.ceil(_FILTER_MARGIN_S * self.rate)
            first = max(0, start - margin) // grid * grid
            sound.seek(min(first * sound.samplerate // self.rate, sound.frames))
            frames = math.ceil((start + length + margin - first) * sound.samplerate / self.rate)
            mono = sound.read(frames, "float32", always_2d=True).mean(axis=1)
            if not np.isfinite(mono).all():
                raise BrokenFileError(self.path, "it holds NaN or infinity")
            if sound.samplerate != self.rate:
                mono = soxr.resample(mono, sound.samplerate, self.rate)
        stretch = mono[start - first :][:length]
        return np.pad(stretch, (0, length - len(stretch)))


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        # Python opens it, since libsndfile cannot spell every name and calls every failure a system error.
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise BrokenFileError(path, error.error_string) from None
    except OSError as error:
        raise BrokenFileError(path, error.strerror) from None
