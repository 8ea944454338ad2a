"""Grey images in IDX files, gzipped or not, as MNIST and Fashion-MNIST ship."""

import bisect
import gzip
import struct
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from gradtight.recipes import reading
from gradtight.recipes.dcgan.images import check_size
from gradtight.recipes.reading import BrokenFileError, UnusableFileError
from gradtight.recipes.spool import Spool

MOST_BYTES = 8 * 10**9  # the 8 million digits of MNIST8M, the largest set in this form, take 6.4 GB
_HEADER = struct.Struct(">4sIII")
_THREE_DIMENSIONS_OF_BYTES = b"\0\0\x08\x03"
_CHUNK = 1 << 18
_READ_ERRORS = (OSError, EOFError, struct.error, zlib.error)


def among(paths: list[Path]) -> list[Path]:
    """The IDX files of images, by name or by content. One that lies beside its unpacked copy counts once."""
    found = [path for path in paths if path.name.lower().removesuffix(".gz").endswith("idx3-ubyte") or _is_idx(path)]
    return [path for path in found if not (_is_packed(path) and path.with_suffix("") in found)]


class _Part(NamedTuple):
    first: int  # the index of its first image
    offset: int
    width: int
    height: int


class IdxFiles:
    """The images of `paths`. A file holds thousands, so a broken one is never skipped.

    They are unpacked to disk: gzip cannot seek, and memory is not to grow with them.
    """

    colour = False

    def __init__(self, paths: list[Path]) -> None:
        self._pixels = Spool()
        self._count = 0
        self._parts = [self._unpack(path) for path in paths]
        self.paths = paths
        self.checksums = [reading.checksum(path) for path in paths]
        self.side = max(min(part.width, part.height) for part in self._parts)

    def __len__(self) -> int:
        return self._count

    def image(self, index: int, size: int) -> Image.Image:
        part = self._parts[bisect.bisect(self._parts, index, key=lambda part: part.first) - 1]
        area = part.width * part.height
        pixels = self._pixels.read(part.offset + (index - part.first) * area, area)
        return Image.frombytes("L", (part.width, part.height), pixels)

    def _unpack(self, path: Path) -> _Part:
        try:
            with _open(path) as file:
                count, height, width = _shape(path, file)
                offset = self._pixels.append(_chunks(file, count * height * width))
                # Reading to the end also checks gzip's checksum. Less than an image there is padding.
                has_more = len(file.read(height * width)) == height * width
        except _READ_ERRORS as error:
            raise _damaged(path, str(error)) from None
        if self._pixels.size - offset < count * height * width:
            raise _damaged(path, f"it ends before the last of its {count:,} images")
        if has_more:
            raise _damaged(path, f"it goes on after the {count:,} images that its header counts")
        self._count += count
        return _Part(self._count - count, offset, width, height)


def _shape(path: Path, file: BufferedIOBase) -> tuple[int, int, int]:
    kind, count, height, width = _HEADER.unpack(file.read(_HEADER.size))
    if kind != _THREE_DIMENSIONS_OF_BYTES or not height * width:
        raise _damaged(path, "it is no IDX file of 8-bit images")
    check_size(path, width, height)
    if count * height * width > MOST_BYTES:
        reason = f"its header counts {count:,} images of {width} by {height}, and the limit is {MOST_BYTES // 10**9} GB"
        raise UnusableFileError(path, reason, "part it into smaller files")
    return count, height, width


def _chunks(file: BufferedIOBase, size: int) -> Iterator[bytes]:
    while chunk := file.read(min(size, _CHUNK)):
        size -= len(chunk)
        yield chunk


def _damaged(path: Path, reason: str) -> UnusableFileError:
    return UnusableFileError(path, reason, "get a whole copy, or move it away")


def _is_idx(path: Path) -> bool:
    try:
        with _open(path) as file:
            return file.read(len(_THREE_DIMENSIONS_OF_BYTES)) == _THREE_DIMENSIONS_OF_BYTES
    except (BrokenFileError, *_READ_ERRORS):
        return False


def _open(path: Path) -> BufferedIOBase:
    reading.check_is_file(path)
    return gzip.open(path) if _is_packed(path) else path.open("rb")


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
