"""Write and read a trace: the steps of each process of one run."""

import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradtight.diff import frames
from gradtight.diff.codec import Decoder, Encoder
from gradtight.diff.frames import Frame, Kind
from gradtight.diff.steps import Step


class StreamWriter:
    """Appends the steps of one process to a trace that exists."""

    def __init__(self, path: Path, *, rank: int, world_size: int, started: int, torch: str) -> None:
        self._path = path
        self._stream = int.from_bytes(os.urandom(4))
        self._encoder = Encoder()
        about = {"rank": rank, "world_size": world_size, "started": started, "torch": torch}
        frames.append(path, Frame(Kind.PROCESS, self._stream, json.dumps(about).encode()))

    def write(self, step: Step) -> None:
        frames.append(self._path, Frame(Kind.STEP, self._stream, self._encoder.encode(step)))


def close(path: Path, *, ending: str = "finished", unchecked: Sequence[str] = ()) -> None:
    """Mark a trace as whole. `ending` is `finished`, `stopped`, `interrupted` or `failed`."""
    frames.append(path, Frame(Kind.END, 0, json.dumps({"ending": ending, "unchecked": unchecked}).encode()))


@dataclass
class Stream:
    """One process that took steps."""

    path: Path
    number: int
    rank: int
    world_size: int
    started: int
    torch: str
    length: int = 0

    def steps(self) -> Iterator[Step]:
        decoder = Decoder()
        for frame in frames.read(self.path, self.number):
            if frame.kind == Kind.STEP:
                with _well_formed(self.path):
                    step = decoder.decode(frame.payload)
                yield step


@dataclass(frozen=True)
class Trace:
    jobs: list[list[Stream]]
    """The processes that trained together, by rank; a program may start several such groups in turn."""
    ending: str
    """As given to `close`, or `cut` if it was never called."""
    unchecked: list[str]

    @property
    def steps(self) -> int:
        return sum(max(stream.length for stream in job) for job in self.jobs)


def open_trace(path: Path) -> Trace:
    """Check every frame and find the processes. The steps themselves are read later, one at a time."""
    streams: dict[int, Stream] = {}
    end: dict[str, Any] = {"ending": "cut", "unchecked": []}
    with _well_formed(path):
        for frame in frames.read(path):
            if Kind(frame.kind) == Kind.PROCESS:
                streams[frame.stream] = Stream(path, frame.stream, **json.loads(frame.payload))
            elif frame.kind == Kind.STEP:
                streams[frame.stream].length += 1
            else:
                end = json.loads(frame.payload)
        return Trace(_jobs(list(streams.values())), end["ending"], end["unchecked"])


def _jobs(streams: list[Stream]) -> list[list[Stream]]:
    jobs: dict[tuple[int, int], list[Stream]] = {}
    turns: Counter[tuple[int, int]] = Counter()
    for stream in sorted(streams, key=lambda stream: stream.started):
        turns[stream.world_size, stream.rank] += 1
        jobs.setdefault((stream.world_size, turns[stream.world_size, stream.rank]), []).append(stream)
    return [sorted(job, key=lambda stream: stream.rank) for job in jobs.values()]


@contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, StopIteration, zlib.error, struct.error) as error:
        raise frames.damaged(path, "a frame holds something unexpected") from error
