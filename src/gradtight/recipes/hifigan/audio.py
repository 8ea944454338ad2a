"""Reading any stretch of a recording, as mono at any rate, without loading the rest; and writing one."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from gradtight.atomic import replacing
from gradtight.recipes.hifigan.decoding import Samples, Sound, checked_frames, opened
from gradtight.recipes.reading import BrokenFileError, Kind, checksum
from gradtight.recipes.spool import Spool

SOUND = Kind(
    suffixes=frozenset(
        {".wav", ".wave", ".bwf", ".w64", ".rf64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2"}
        | {".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".voc", ".ircam"}
    ),
    signature=re.compile(
        rb"(RIFF|RIFX|RF64)....WAVE|FORM....AIF|fLaC|OggS|ID3[\2-\4]|\xff[\xfb\xf3\xe3]|NIST_1A", re.S
    ),
    foreign_suffixes=frozenset(
        {".m4a", ".m4b", ".aac", ".wma", ".amr", ".awb", ".3gp", ".ape", ".wv", ".tta", ".mpc", ".shn", ".spx"}
        | {".ac3", ".dts", ".dsf", ".mka", ".weba", ".webm", ".mp4", ".alac", ".ra"}
        | {".pcm", ".raw", ".gsm", ".g722", ".g729", ".ulaw", ".alaw", ".sln", ".vox"}  # no header gives their rate
    ),
    foreign_signature=re.compile(rb"....ftyp(M4[AB] |3gp)|#!AMR|wvpk|ajkg|TTA1", re.S),
    convert_to="WAV or FLAC",
)

_FILTER_MARGIN_S = 0.05  # more than the resampler's filter reaches
# A file that cannot seek is decoded from its start for each stretch, at about 1 ms a second, or else unpacked.
_UNPACKED_FROM_S = 30
# libsndfile lands on the wrong sample in a Vorbis file's last page: 255 packets of at most 2,048 in practice.
_VORBIS_PAGE_FRAMES = 255 * 2048
_SAMPLE_BYTES = 4
_SOFTWARE = "gradtight"


@dataclass(frozen=True, slots=True)
class Recording:
    """A sound file, seen as `length` samples at `rate`."""

    path: Path
    rate: int
    length: int
    checksum: int
    _stored_rate: int
    _stored_frames: int
    _unpacked: tuple[Spool, int] | None  # and the offset there

    @classmethod
    def open(cls, path: Path, rate: int, spool: Spool | None = None) -> "Recording":
        """Check the whole file. Many recordings should share a `spool`, since each takes a file descriptor."""
        with opened(path) as sound:
            frames, stored_rate, can_seek = checked_frames(path, sound), sound.samplerate, sound.can_seek
        unpacked = None
        if not can_seek and frames > _UNPACKED_FROM_S * stored_rate:
            spool = spool or Spool()
            with opened(path) as sound:
                unpacked = spool, spool.append(block.mean(axis=1).tobytes() for block in sound.channel_blocks())
        return cls(path, rate, math.ceil(frames * rate / stored_rate), checksum(path), stored_rate, frames, unpacked)

    def read(self, start: int, length: int) -> Samples:
        """That stretch of what resampling the whole file would give, with silence after its end."""
        # Reading must begin at an instant where both rates have a sample.
        grid = self.rate // math.gcd(self.rate, self._stored_rate)
        margin = math.ceil(_FILTER_MARGIN_S * self.rate)
        first = max(0, start - margin) // grid * grid
        first_frame = min(first * self._stored_rate // self.rate, self._stored_frames)
        frames = math.ceil((start + length + margin - first) * self._stored_rate / self.rate)
        mono = self._stored(first_frame, min(frames, self._stored_frames - first_frame))
        if self._stored_rate != self.rate:
            mono = soxr.resample(mono, self._stored_rate, self.rate)
        stretch = mono[start - first :][:length]
        return np.pad(stretch, (0, length - len(stretch)))

    def _stored(self, first: int, frames: int) -> Samples:
        """Mono at the file's own rate."""
        if not frames:
            return np.zeros(0, np.float32)
        if self._unpacked:
            spool, offset = self._unpacked
            return np.frombuffer(spool.read(offset + first * _SAMPLE_BYTES, frames * _SAMPLE_BYTES), np.float32)
        with opened(self.path) as sound:
            lead = first - _seek_towards(sound, first)
            blocks = [block.mean(axis=1) for block in sound.channel_blocks(lead + frames)]
            mono = np.concatenate([np.zeros(0, np.float32), *blocks])[lead:]
            if len(mono) < frames or sound.samplerate != self._stored_rate or not np.isfinite(mono).all():
                raise BrokenFileError(self.path, "it has changed since the start")
        return mono


def _seek_towards(sound: Sound, frame: int) -> int:
    """Go as near to `frame` as the format allows exactly, without passing it, and return the place."""
    if not sound.can_seek:
        return 0
    last = sound.frames - _VORBIS_PAGE_FRAMES if sound.subtype == "VORBIS" else sound.frames
    frame = min(frame, last)
    return int(sound.seek(frame)) if frame > 0 else 0


def write(path: Path, blocks: Iterable[Samples], rate: int) -> None:
    """Mono in 16 bits, with gradtight's name in the file's tags."""
    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        soundfile.SoundFile(file, "w", rate, channels=1, format=path.suffix[1:]) as sound,
    ):
        sound.software = _SOFTWARE
        for block in blocks:
            sound.write(block)


def is_ours(path: Path) -> bool:
    """Whether `write` made the file."""
    try:
        with opened(path) as sound:
            return bool(sound.software.partition(" ")[0] == _SOFTWARE)  # libsndfile adds its own name
    except BrokenFileError:
        return False
