"""`--mels`: each recording with an acoustic model's spectrogram of it."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gradtight import GradtightError
from gradtight.recipes import files, reading
from gradtight.recipes.hifigan.audio import Recording
from gradtight.recipes.hifigan.data import Segments, opening
from gradtight.recipes.hifigan.exchange.spectrograms import Spectrogram, is_spectrogram
from gradtight.recipes.hifigan.mel import LogMel, whole_frames
from gradtight.recipes.hifigan.presets import Preset
from gradtight.recipes.loader import Example

Pairs = dict[Path, Spectrogram]  # by the recording's path

# Ways of padding differ by a frame. One that pads nothing has three fewer, and all of them are shifted.
_SLACK_FRAMES = 2
# In mean distance of log-mels. Predictions are off by a fraction of 1. Another base of the logarithm, decibels or
# a normalisation put speech, which lies near -5, off by 2 or more.
_OTHER_KIND_FROM = 1.5
_LONGEST_SHIFT = 32  # frames, which is more than a syllable
# Where even the best shift correlates less, the best is a matter of chance.
_RELATED_FROM = 0.5


class PairedSegments(Segments):
    """Segments that begin with a frame, each with its frames."""

    def __init__(self, recordings: list[Recording], length: int, pairs: Pairs, hop: int) -> None:
        super().__init__(recordings, length)
        self.pairs, self.hop = pairs, hop

    def draw(self, index: int, random: np.random.Generator) -> Example:
        recording, frames = self.recording(index), self.length // self.hop
        spectrogram = self.pairs[recording.path]
        available = min(spectrogram.frames, recording.length // self.hop)
        first = int(random.integers(max(0, available - frames), endpoint=True))
        return {"audio": recording.read(first * self.hop, self.length)[None], "mel": spectrogram.read(first, frames)}


def match(recordings: list[Recording], data: Path, mels: Path, preset: Preset) -> Pairs:
    """By the path below each folder, or else by a name that is the only one in both."""
    if not mels.is_dir():
        raise GradtightError(f"--mels {mels} is not a folder.")
    by_path = {_bare(path, mels): path for path in files.find(mels) if is_spectrogram(path)}
    by_name = {bare.name: path for bare, path in by_path.items()}
    wanted = [_bare(one.path, data) for one in recordings]
    namesakes = Counter(bare.name for bare in [*by_path, *wanted])
    paths = []
    for recording, bare in zip(recordings, wanted, strict=True):
        if bare in by_path:
            paths.append(by_path[bare])
        elif bare.name in by_name and namesakes[bare.name] == 2:
            paths.append(by_name[bare.name])
        else:
            raise GradtightError(
                f"{recording.path} has no spectrogram of its own: save one as {mels / bare}.npy, "
                "or move the recording out of --data."
            )
    spectrograms, broken = reading.readable(paths, lambda path: Spectrogram.open(path, preset.bands))
    if broken:
        raise GradtightError(f"{broken[0]}: save it again.")
    for recording, spectrogram in zip(recordings, spectrograms, strict=True):
        _check_length(recording, spectrogram, preset.hop)
    return {recording.path: each for recording, each in zip(recordings, spectrograms, strict=True)}


def are_of_another_kind(pairs: Pairs, recordings: list[Recording], preset: Preset) -> bool:
    """Whether a generator that learns these could not be given the spectrogram that `preset` computes."""
    distances = [float((own - given).abs().mean()) for own, given in _side_by_side(pairs, recordings, preset)]
    return bool(np.mean(distances) > _OTHER_KIND_FROM)


def check_not_shifted(pairs: Pairs, recordings: list[Recording], preset: Preset) -> None:
    """Spectrograms of any kind rise and fall with the recording's own, so a shift shows in their correlation."""
    shifts = range(-_LONGEST_SHIFT, _LONGEST_SHIFT + 1)
    total = torch.zeros(len(shifts))
    for both in _side_by_side(pairs, recordings, preset):
        own, given = map(_changes, both)
        total += nn.functional.conv1d(given, own.unsqueeze(0), padding=_LONGEST_SHIFT)[0]
    correlation = dict(zip(shifts, (total / len(recordings)).tolist(), strict=True))
    best = max(shifts, key=correlation.__getitem__)
    if abs(best) >= _SLACK_FRAMES and correlation[best] > _RELATED_FROM:
        raise GradtightError(
            f"the spectrograms of --mels, such as {pairs[recordings[0].path].path}, are {abs(best)} frames "
            f"{'behind' if best > 0 else 'ahead of'} their recordings, so they do not line up: "
            "make them with teacher forcing, and with windows centred on their frames."
        )


def _changes(spectrogram: Tensor) -> Tensor:
    """Without each band's level, and of length 1."""
    centred = spectrogram - spectrogram.mean(dim=1, keepdim=True)
    return nn.functional.normalize(centred.flatten(), dim=0).view_as(centred)


def _side_by_side(pairs: Pairs, recordings: list[Recording], preset: Preset) -> Iterator[tuple[Tensor, Tensor]]:
    """For each recording's opening, the spectrogram that `preset` computes and the given one."""
    mel = LogMel(preset)
    for recording in recordings:
        own = mel(whole_frames(opening(recording), preset))[0]
        yield own, torch.from_numpy(pairs[recording.path].read(0, own.shape[1]))


def _check_length(recording: Recording, spectrogram: Spectrogram, hop: int) -> None:
    if abs(spectrogram.frames - recording.length / hop) > _SLACK_FRAMES:
        raise GradtightError(
            f"{spectrogram.path} has {spectrogram.frames:,} frames, and {recording.path} has "
            f"{recording.length // hop:,} at {recording.rate:,} Hz and a hop of {hop}, so they do not line up: "
            "make it at that rate and hop, with teacher forcing, from the untrimmed recording."
        )


def _bare(path: Path, folder: Path) -> Path:
    """macOS stores accents apart from their letters."""
    return Path(unicodedata.normalize("NFC", str(path.relative_to(folder).with_suffix(""))))
