"""Sound files through libsndfile, with the faults that it passes over in silence."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from gradtight.recipes.reading import BrokenFileError, UnusableFileError, check_is_file

Samples = NDArray[np.float32]

RATES = range(1000, 768_001)  # outside these, resampling one segment can take gigabytes
# Floating-point masters go a little past 1. Samples on the scale of integers go far past it.
LOUDEST = 8
SILENT_BELOW = 1e-3
# One live channel among silent ones gives a sum as loud as itself. Two of opposite polarity give next to nothing.
_CANCELLED = 0.05
_BLOCK_SAMPLES = 1 << 18
_UNKNOWN_FRAMES = 2**63 - 1
# Writers that count the header as data, or add a short tag, are off by less than this.
_SLACK_BYTES = 512
# Tags and padding may follow the sound, and even at a constant bit rate an MP3's length is guessed a little short.
_TAG_BYTES = 2048
_GUESS_ERROR = 0.01
# A program that writes to a pipe cannot go back to the header, and puts a size near 2 or 4 GiB there.
_PLACEHOLDER_SIZES = (range(0x7F00_0000, 0x8000_1000), range(0xFFFF_0000, 2**64))
_SIZE_IN_LOG = re.compile(r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_WRITE_AGAIN = "write it again as WAV or FLAC, for example with ffmpeg"


class Sound(soundfile.SoundFile):  # type: ignore[misc]
    """A sound file that is read forwards."""

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which garbles an MP3's next frames."""
        return False

    @property
    def can_seek(self) -> bool:
        """After a seek an MP3 lacks the bits that earlier frames hold for it. GSM cannot seek at all."""
        return super().seekable() and self.frames != _UNKNOWN_FRAMES and not self.subtype.startswith("MPEG")

    def channel_blocks(self, frames: int = _UNKNOWN_FRAMES) -> Iterator[Samples]:
        """The next `frames`, or as many as there are, as arrays of (frames, channels)."""
        while frames > 0:
            block = self.read(min(frames, _BLOCK_SAMPLES // self.channels), "float32", always_2d=True)
            if not len(block):
                return
            frames -= len(block)
            yield block


@contextmanager
def opened(path: Path) -> Iterator[Sound]:
    check_is_file(path)
    try:
        # Python opens it, since libsndfile cannot spell every name and calls every failure a system error.
        with path.open("rb") as file, Sound(os.dup(file.fileno())) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise BrokenFileError(path, error.error_string) from None
    except OSError as error:
        raise BrokenFileError(path, error.strerror) from None


def checked_frames(path: Path, sound: Sound) -> int:
    """Decode the whole file, and return its true length."""
    if sound.samplerate not in RATES:
        limits = f"the limits are {RATES[0]:,} and {RATES[-1]:,}"
        raise UnusableFileError(path, f"its rate is {sound.samplerate:,} Hz, and {limits}", "resample it")
    frames, peak, mono_peak = 0, 0.0, 0.0
    try:
        for block in sound.channel_blocks(sound.frames):  # asking for more would hide where decoding stops
            if not np.isfinite(block).all():
                raise BrokenFileError(path, "it holds NaN or infinity")
            frames += len(block)
            peak = max(peak, float(np.abs(block).max()))
            mono_peak = max(mono_peak, float(np.abs(block.mean(axis=1)).max()))
    except soundfile.LibsndfileError as error:
        raise BrokenFileError(path, f"it is cut off or damaged: {error.error_string}") from None

    if _is_cut_off(path, sound, frames):
        raise BrokenFileError(path, f"it is cut off after {frames / sound.samplerate:.2f} seconds")
    if _has_more(path, sound):
        raise UnusableFileError(path, "its header gives no length, or too short a one", _WRITE_AGAIN)
    if not frames:
        raise BrokenFileError(path, "it is empty")
    if peak > LOUDEST:
        way_out = "scale it, dividing by 32,768 if the samples were 16-bit integers"
        raise UnusableFileError(path, f"its samples reach {peak:.6g}, where full scale is 1", way_out)
    if sound.channels * mono_peak < _CANCELLED * peak and peak > SILENT_BELOW:
        raise UnusableFileError(path, "its channels cancel each other", "keep one channel of it")
    return frames


def _is_cut_off(path: Path, sound: Sound, frames: int) -> bool:
    """libsndfile shortens most formats to what is there, and says so only in its log."""
    if sound.format == "MP3":
        return frames < sound.frames and _mp3_states_length(path)
    if sound.format == "NIST":  # here the log is silent too
        with path.open("rb") as file:
            return any(frames < int(count) for count in re.findall(rb"sample_count -i (\d+)", file.read(1024)))
    if sound.format == "OGG":
        return "lacks an end-of-stream bit" in sound.extra_info and "Junk after" in sound.extra_info
    for stated, present in _SIZE_IN_LOG.findall(sound.extra_info):
        if int(stated) > int(present) + _SLACK_BYTES and not any(int(stated) in each for each in _PLACEHOLDER_SIZES):
            return True
    return bool(frames < sound.frames != _UNKNOWN_FRAMES)


def _has_more(path: Path, sound: Sound) -> bool:
    """Whether decoding stopped with sound left in the file.

    It does where a recorder died before it wrote the length, where Oggs or MP3s were joined, and where the
    length of an MP3 of varying bit rate is guessed from its first frame.
    """
    position, size = os.lseek(sound.name, 0, os.SEEK_CUR), path.stat().st_size
    if size - position <= max(_TAG_BYTES, _GUESS_ERROR * size):
        return False
    if sound.format == "MP3":
        with path.open("rb") as file:
            file.seek(-_SLACK_BYTES, os.SEEK_END)
            return not re.search(b"APETAGEX|LYRICS200|3DI\x04", file.read())  # tags, which may hold a picture
    return not sound.frames or sound.format == "OGG" or "Unknown chunk marker" in sound.extra_info


def _mp3_states_length(path: Path) -> bool:
    """Without a Xing header in the first frame, the length is only an estimate."""
    with path.open("rb") as file:
        tag = file.read(10)
        if tag.startswith(b"ID3"):  # its size has seven bits to a byte
            file.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:]))), os.SEEK_CUR)
        return bool(re.search(b"Xing|Info", file.read(64)))
