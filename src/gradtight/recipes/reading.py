"""Reading a folder's data once before training, so that what cannot be used is known from the start."""

import re
import stat
import warnings
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gradtight import GradtightError, GradtightWarning
from gradtight.recipes import files, replicas

T = TypeVar("T")

THREADS = 4
_FILES_AT_ONCE = 256  # the pool holds a future for each file that it is given
_CHUNK = 1 << 20
_SIGNATURE_BYTES = 16
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".z", ".lz4", ".zip", ".7z")

# Collections of any age have the odd broken file. More than that has a cause, such as an unfinished download.
_FEW_FILES = 5
_FEW_FILES_SHARE = 0.01
# A few files can still be much of the data, as one long recording among short ones is.
_FEW_BYTES = 1_000_000
_FEW_BYTES_SHARE = 0.1
_NAMED_IN_A_REFUSAL = 3


class BrokenFileError(GradtightError):
    """A file that is damaged, empty or gone."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} cannot be read ({str(reason).rstrip('.')})")
        self.path = path

    def report(self) -> None:
        warnings.warn(f"{self}, and is skipped.", GradtightWarning, stacklevel=1)


class UnusableFileError(GradtightError):
    """A file with good data in a form that the recipe cannot take. It is never skipped."""

    def __init__(self, path: Path, reason: str, way_out: str) -> None:
        super().__init__(f"{path} cannot be used ({reason}): {way_out}.")


@dataclass(frozen=True)
class Kind:
    """How to tell sound, or images, from the transcripts, labels and other files beside them."""

    suffixes: frozenset[str]
    signature: re.Pattern[bytes]  # how such a file begins, for those with another suffix or none
    foreign_suffixes: frozenset[str]  # of this kind, but the library has no decoder
    foreign_signature: re.Pattern[bytes]
    convert_to: str

    def among(self, paths: list[Path]) -> list[Path]:
        named = {path for path in paths if path.suffix.lower() in self.suffixes}
        # `a.m4a` beside `a.wav` has been converted, and `a.wav.bak` is a backup.
        covered = named | {path.with_suffix("") for path in named}
        others = [path for path in paths if path not in named and not {_bare(path), path.with_suffix("")} & covered]
        if packed := [path for path in others if self._is_compressed(path)]:
            raise UnusableFileError(
                packed[0],
                f"it is compressed, and the folder has {len(packed):,} such files",
                "unpack them, or move them away",
            )
        beginnings = {path: _beginning(path) for path in others}
        if foreign := [path for path in others if self._is_foreign(path, beginnings[path])]:
            raise UnusableFileError(
                foreign[0],
                f"there is no decoder for its format, and the folder has {len(foreign):,} of such formats",
                f"convert them to {self.convert_to} under the same names, or move them away",
            )
        named.update(path for path in others if self.signature.match(beginnings[path]))
        return [path for path in paths if path in named]

    def _is_compressed(self, path: Path) -> bool:
        """As `a.wav.gz` is."""
        inner = path.with_suffix("").suffix.lower()
        return path.suffix.lower() in _COMPRESSED_SUFFIXES and inner in self.suffixes

    def _is_foreign(self, path: Path, beginning: bytes) -> bool:
        return path.suffix.lower() in self.foreign_suffixes or bool(self.foreign_signature.match(beginning))


def readable(paths: list[Path], read: Callable[[Path], T]) -> tuple[list[T], list[BrokenFileError]]:
    """What `read` gives for each file, and the errors of the broken ones, which are for `skip` to judge."""

    def attempt(path: Path) -> T | BrokenFileError:
        try:
            check_is_file(path)
            return read(path)
        except BrokenFileError as error:
            return error

    from tqdm import tqdm  # here, so that the GPU's tests can import the recipes' Engines without it

    results: list[T | BrokenFileError] = []
    progress = tqdm(desc="reading", total=len(paths), unit=" files", delay=2, leave=False, disable=None)
    with progress, ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(paths), _FILES_AT_ONCE):
            results += pool.map(attempt, paths[first : first + _FILES_AT_ONCE])
            progress.update(len(results) - first)
    broken = [result for result in results if isinstance(result, BrokenFileError)]
    return [result for result in results if not isinstance(result, BrokenFileError)], broken


def skip(broken: list[BrokenFileError], paths: list[Path]) -> None:
    """Name the broken ones of `paths` if they are few, and refuse to train without them if they are not."""
    if not broken:
        return
    lost, whole = _size(error.path for error in broken), _size(paths)
    if not are_few(len(broken), len(paths)) or lost > max(_FEW_BYTES, _FEW_BYTES_SHARE * whole):
        named = "; ".join(map(str, broken[:_NAMED_IN_A_REFUSAL]))
        raise GradtightError(
            f"too much of --data is broken to train without it ({len(broken):,} of {len(paths):,} files, "
            f"{lost / max(whole, 1):.0%} of the bytes): {named}. Repair them, or move them away."
        )
    if replicas.rank() == 0:  # every rank reads the same list
        for error in broken:
            error.report()


def are_few(broken: int, total: int) -> bool:
    return broken <= max(_FEW_FILES, _FEW_FILES_SHARE * total) and 2 * broken < total


def check_is_file(path: Path) -> None:
    """Opening a named pipe would wait for ever."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        reason = "it is in iCloud, and not downloaded" if files.is_in_icloud(path) else error.strerror
        raise BrokenFileError(path, reason) from None
    if not stat.S_ISREG(mode):
        raise BrokenFileError(path, "it is not a regular file")


def checksum(path: Path) -> int:
    """Of the bytes and not of what they decode to, which may change with the decoder's version."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
    return crc


def _bare(path: Path) -> Path:
    """Without the mark that an editor puts after a backup's name."""
    return path.parent / path.name.removesuffix("~")


def _beginning(path: Path) -> bytes:
    try:
        check_is_file(path)
        with path.open("rb") as file:
            return file.read(_SIGNATURE_BYTES)
    except (BrokenFileError, OSError):
        return b""


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())
