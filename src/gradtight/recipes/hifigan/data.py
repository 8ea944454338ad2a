"""A folder of recordings, parted into segments to train on and files to validate on."""

import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from gradtight import GradtightError
from gradtight.recipes import files, reading
from gradtight.recipes.hifigan import val_list
from gradtight.recipes.hifigan.audio import SOUND, Recording
from gradtight.recipes.hifigan.decoding import SILENT_BELOW, Samples
from gradtight.recipes.loader import Example
from gradtight.recipes.spool import Spool

# A recording is drawn once an epoch for each such stretch of it, and validated on its first.
STRETCH_S = 10
_HELD_OUT_ONE_IN = 20
_HELD_OUT_AT_MOST = 16
_MP3_PADDING_S = 0.25  # encoders and decoders differ in the silence that they add or drop
# An MP3 correlates with its source at 0.9 or more, and two takes of one sentence at far less than this.
_SAME_SOUND_FROM = 0.7


class Segments:
    """Segments of `length` samples from random places in the recordings."""

    def __init__(self, recordings: list[Recording], length: int) -> None:
        self.recordings, self.length = recordings, length
        self._ends = np.cumsum([max(1, one.length // (STRETCH_S * one.rate)) for one in recordings])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def recording(self, index: int) -> Recording:
        return self.recordings[int(self._ends.searchsorted(index, side="right"))]

    def draw(self, index: int, random: np.random.Generator) -> Example:
        recording = self.recording(index)
        start = random.integers(max(0, recording.length - self.length), endpoint=True)
        return {"audio": recording.read(int(start), self.length)[None]}


def split(folder: Path, rate: int, listed: Path | None = None) -> tuple[list[Recording], list[Recording]]:
    """The recordings to train on, and those to validate on: the `listed` ones, or a few with sound."""
    paths = SOUND.among(files.find(folder))
    recordings, broken = reading.readable(paths, partial(Recording.open, rate=rate, spool=Spool()))
    copies = _converted_mp3s(recordings)
    recordings = [one for one in recordings if one.path not in copies]
    named = val_list.read(listed, folder, [path for path in paths if path not in copies]) if listed else set()
    for error in broken:
        if error.path in named:
            raise GradtightError(f"{error}, and {listed} names it: repair it, or take it off the list.")
    reading.skip(broken, paths)
    if not recordings:
        raise GradtightError(f"{folder} holds no readable recordings (such as WAV, FLAC or MP3).")
    if len(recordings) == 1:
        raise GradtightError(f"{folder} holds one recording, and a second is needed to validate on.")

    chosen = named if listed else _choose(recordings, folder)
    training = [one for one in recordings if one.path not in chosen]
    validation = [one for one in recordings if one.path in chosen]
    if not training:
        raise GradtightError(f"{listed} names every recording in {folder}, which leaves none to train on.")
    if not validation:
        cause = f"{listed} names no readable recording" if listed else f"{folder} holds only silence"
        raise GradtightError(f"{cause}, so there is nothing to validate on.")
    return training, validation


def opening(recording: Recording) -> Samples:
    """The recording's first stretch."""
    return recording.read(0, min(recording.length, STRETCH_S * recording.rate))


def _converted_mp3s(recordings: list[Recording]) -> set[Path]:
    """`a.mp3` beside an `a.wav` of its sound is the same recording, which must not train while the other validates."""
    mp3s = {one.path.with_suffix(""): one for one in recordings if one.path.suffix.lower() == ".mp3"}
    copies = set()
    for one in recordings:
        mp3 = mp3s.get(one.path.with_suffix(""), one)
        if mp3 is not one and _sound_alike(mp3, one):
            copies.add(mp3.path)
    return copies


def _sound_alike(a: Recording, b: Recording) -> bool:
    """Whether they are as long, and their openings match at some shift."""
    if abs(a.length - b.length) >= _MP3_PADDING_S * a.rate:
        return False
    first, second = opening(a), opening(b)
    if max(np.abs(first).max(), np.abs(second).max()) <= SILENT_BELOW:
        return True
    size = 1 << (len(first) + len(second)).bit_length()
    correlation = np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size).conj())
    return bool(correlation.max() > _SAME_SOUND_FROM * np.linalg.norm(first) * np.linalg.norm(second))


def _choose(recordings: list[Recording], folder: Path) -> set[Path]:
    """Chosen by name and not by seed, so that the figures of different runs can be compared."""
    shuffled = sorted(recordings, key=lambda one: zlib.crc32(bytes(one.path.relative_to(folder))))
    audible = (one.path for one in shuffled if np.abs(opening(one)).max() > SILENT_BELOW)
    return set(islice(audible, min(max(1, len(recordings) // _HELD_OUT_ONE_IN), _HELD_OUT_AT_MOST)))
