"""The container of a trace: a signature, then checksummed frames."""

import os
import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gradtight.errors import GradtightError

FORMAT = 1
SIGNATURE = b"gradtight trace "
FIRST_LINE = SIGNATURE + b"%d\n" % FORMAT
FIELDS = struct.Struct("<BIII")
# The fields have a checksum of their own, or a damaged length would pass for a cut.
HEADER = struct.Struct(f"<{FIELDS.size}sH")
# A step of a million tensors would fit.
LARGEST_FRAME_BYTES = 1 << 27


class Kind(IntEnum):
    PROCESS = 1
    STEP = 2
    END = 3


class Frame(NamedTuple):
    kind: int
    stream: int
    payload: bytes


def create(path: Path) -> None:
    """Start an empty trace. An older trace is replaced, but no other file."""
    check_replaceable(path)
    try:
        path.write_bytes(FIRST_LINE)
    except OSError as error:
        raise GradtightError(f"cannot write {path}: {error.strerror}") from error


def check_replaceable(path: Path) -> None:
    try:
        if not path.exists():
            return
        if not path.is_file():
            raise GradtightError(f"cannot write a trace to {path}: it is not a plain file")
        path.open("rb+").close()
        replaceable = is_trace(path) or not path.stat().st_size
    except OSError as error:
        raise GradtightError(f"cannot write {path}: {error.strerror}") from error
    if not replaceable:
        raise GradtightError(f"{path} exists and is not a trace: remove it, or choose another name")


def is_trace(path: Path) -> bool:
    """Of any format."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _format_of(file) is not None


def _format_of(file: BinaryIO) -> int | None:
    line = file.readline(len(FIRST_LINE) + 8)
    version = line.removeprefix(SIGNATURE).strip()
    return int(version) if line.startswith(SIGNATURE) and version.isdigit() else None


def drop_torn_frame(path: Path) -> None:
    """A process that is killed as it writes leaves part of a frame, which nothing may follow."""
    os.truncate(path, len(FIRST_LINE) + sum(HEADER.size + len(frame.payload) for frame in read(path)))


def append(path: Path, frame: Frame) -> None:
    fields = FIELDS.pack(frame.kind, frame.stream, len(frame.payload), zlib.crc32(frame.payload))
    data = HEADER.pack(fields, zlib.crc32(fields) & 0xFFFF) + frame.payload
    # One unbuffered write, so that a kill loses no finished step.
    with path.open("ab", buffering=0) as file:
        if (written := file.write(data)) != len(data):
            file.truncate(file.tell() - written)
            raise OSError(f"the disk that holds {path} is full")


def read(path: Path, stream: int | None = None) -> Iterator[Frame]:
    """The whole frames of one stream, or of all, up to the end of the file or the cut."""
    try:
        if path.exists() and not path.is_file():
            raise GradtightError(f"cannot read {path}: a trace is a plain file, not a folder or a pipe")
        with path.open("rb") as file:
            _check_signature(path, file)
            yield from _frames(path, file, stream)
    except OSError as error:
        raise GradtightError(f"cannot read {path}: {error.strerror or error}") from error


def damaged(path: Path, how: str) -> GradtightError:
    return GradtightError(f"{path} is damaged ({how}): copy or record it again")


def _check_signature(path: Path, file: BinaryIO) -> None:
    version = _format_of(file)
    if version is None:
        what = "not a gradtight trace" if file.tell() else "empty"
        raise GradtightError(f"{path} is {what}: `gradtight record --out FILE SCRIPT` writes a trace")
    if version != FORMAT:
        raise GradtightError(
            f"{path} has trace format {version}, and this gradtight reads format {FORMAT}: it needs a newer gradtight"
        )


def _frames(path: Path, file: BinaryIO, wanted: int | None) -> Iterator[Frame]:
    size = os.fstat(file.fileno()).st_size
    while len(header := file.read(HEADER.size)) == HEADER.size:
        fields, check = HEADER.unpack(header)
        kind, stream, length, checksum = FIELDS.unpack(fields)
        start = file.tell()
        if zlib.crc32(fields) & 0xFFFF != check:
            raise damaged(path, f"wrong checksum at byte {start - HEADER.size:,}")
        if length > LARGEST_FRAME_BYTES:
            raise damaged(path, f"a frame is larger than the limit of {LARGEST_FRAME_BYTES >> 20} MiB")
        if start + length > size:
            return
        if wanted not in (None, stream):
            file.seek(length, os.SEEK_CUR)
            continue
        payload = file.read(length)
        if zlib.crc32(payload) != checksum:
            raise damaged(path, f"wrong checksum at byte {start:,}")
        yield Frame(kind, stream, payload)
