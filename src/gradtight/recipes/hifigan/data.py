"""A folder of recordings, parted into segments to train on and files to validate on."""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradtight import GradtightError
from gradtight.recipes import files
from gradtight.recipes.hifigan import val_list
from gradtight.recipes.hifigan.audio import SUFFIXES, Recording
from gradtight.recipes.loader import Example

# A recording is drawn once an epoch for each such stretch of it, and validated on its first.
STRETCH_S = 10
_HELD_OUT_ONE_IN = 20
_HELD_OUT_AT_MOST = 16
_SILENT_BELOW = 1e-3


class Segments:
    """Segments of `length` samples from random places in the recordings."""

    def __init__(self, recordings: list[Recording], length: int) -> None:
        self.recordings, self.length = recordings, length
        self._ends = np.cumsum([max(1, one.length // (STRETCH_S * one.rate)) for one in recordings])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def draw(self, index: int, random: np.random.Generator) -> Example:
        recording = self.recordings[self._ends.searchsorted(index, side="right")]
        start = random.integers(max(0, recording.length - self.length), endpoint=True)
        return {"audio": recording.read(int(start), self.length)[None]}


def split(folder: Path, rate: int, listed: Path | None = None) -> tuple[list[Recording], list[Recording]]:
    """The recordings to train on, and those to validate on: the `listed` ones, or a few with sound."""
    paths = [path for path in files.find(folder) if path.suffix.lower() in SUFFIXES]
    recordings = list(files.readable(paths, partial(Recording.open, rate=rate)))
    if not recordings:
        raise GradtightError(f"{folder} holds no readable recordings ({', '.join(SUFFIXES)}).")
    if len(recordings) == 1:
        raise GradtightError(f"{folder} holds one recording, and a second is needed to validate on.")

    chosen = val_list.read(listed, folder, paths) if listed else _choose(recordings, folder)
    training = [one for one in recordings if one.path not in chosen]
    validation = [one for one in recordings if one.path in chosen]
    if not training:
        raise GradtightError(f"{listed} names every recording in {folder}, which leaves none to train on.")
    if not validation:
        cause = f"{listed} names no readable recording" if listed else f"{folder} holds only silence"
        raise GradtightError(f"{cause}, so there is nothing to validate on.")
    return training, validation


def openings(recordings: list[Recording]) -> Iterator[tuple[Recording, NDArray[np.float32]]]:
    """The first stretch of each recording. Broken ones are named and skipped."""
    for one in recordings:
        try:
            yield one, one.read(0, min(one.length, STRETCH_S * one.rate))
        except files.BrokenFileError as error:
            error.report()


def _choose(recordings: list[Recording], folder: Path) -> set[Path]:
    """Chosen by name and not by seed, so that the figures of different runs can be compared."""
    shuffled = sorted(recordings, key=lambda one: zlib.crc32(bytes(one.path.relative_to(folder))))
    audible = (one.path for one, audio in openings(shuffled) if np.abs(audio).max() > _SILENT_BELOW)
    return set(islice(audible, min(max(1, len(recordings) // _HELD_OUT_ONE_IN), _HELD_OUT_AT_MOST)))
