"""Grey images in IDX files, gzipped or not, as MNIST and Fashion-MNIST ship."""

import bisect
import gzip
import shutil
import struct
import tempfile
import threading
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from gradtight.recipes.files import BrokenFileError, readable

_HEADER = struct.Struct(">4sIII")
_THREE_DIMENSIONS_OF_BYTES = b"\0\0\x08\x03"


def among(paths: list[Path]) -> list[Path]:
    """The IDX files of images. One that lies beside its unpacked copy counts once."""
    found = [path for path in paths if path.name.lower().removesuffix(".gz").endswith("idx3-ubyte")]
    return [path for path in found if not (_is_packed(path) and path.with_suffix("") in found)]


class _Part(NamedTuple):
    path: Path
    first: int  # the index of its first image
    offset: int
    width: int
    height: int


class IdxFiles:
    """The images of the readable ones of `paths`.

    They are unpacked into a nameless temporary file: gzip cannot seek, and memory is not to grow with them.
    """

    colour = False

    def __init__(self, paths: list[Path]) -> None:
        self._pixels = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._pixels.close)
        self._lock = threading.Lock()
        self._count = 0
        self._parts = list(readable(paths, self._unpack))
        self.paths = [part.path for part in self._parts]
        self.side = max((min(part.width, part.height) for part in self._parts), default=0)

    def __len__(self) -> int:
        return self._count

    def image(self, index: int, size: int) -> Image.Image:
        part = self._parts[bisect.bisect(self._parts, index, key=lambda part: part.first) - 1]
        area = part.width * part.height
        with self._lock:
            self._pixels.seek(part.offset + (index - part.first) * area)
            return Image.frombytes("L", (part.width, part.height), self._pixels.read(area))

    def _unpack(self, path: Path) -> _Part:
        offset = self._pixels.tell()
        try:
            with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
                kind, count, height, width = _HEADER.unpack(file.read(_HEADER.size))
                if kind != _THREE_DIMENSIONS_OF_BYTES or not height * width:
                    raise BrokenFileError(path, "it is no IDX file of 8-bit images")
                shutil.copyfileobj(file, self._pixels)
        except (OSError, EOFError, struct.error, zlib.error) as error:
            raise BrokenFileError(path, error) from None
        if self._pixels.tell() - offset < count * height * width:
            raise BrokenFileError(path, f"it ends before the last of its {count:,} images")
        self._count += count
        return _Part(path, self._count - count, offset, width, height)


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
