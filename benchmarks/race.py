"""Timing by turns. Each contender has a process of its own, and they alternate, so all meet the same machine."""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from benchmarks.results import Spread

_GRADTIGHT = (sys.executable, "-m", "gradtight")


@dataclass(frozen=True)
class Contender:
    way: str
    workload: Mapping[str, Any]
    """The arguments of `workloads.build`."""
    under: Sequence[str] = ()
    """A gradtight command to run it under, such as `["audit"]`."""
    faulty: bool = False
    """Whether that command may end in failure."""


@dataclass(frozen=True)
class Run:
    seconds: list[float]
    """Of each turn."""
    resident: list[int]
    """The process's bytes in memory after each turn."""
    reserved: int
    """The most bytes that CUDA's allocator has held since the first turn. A graph's pool counts whole."""
    replays: int
    digest: str
    """Of the final weights."""
    moves: list[float]
    """How far a sample of the weights has moved."""
    command_seconds: float
    """CPU time of the whole command, from the first import to the last report."""

    def time_over(self, other: "Run") -> Spread:
        """Turn by turn, without the first, which warms up."""
        return Spread.of([own / theirs for own, theirs in zip(self.seconds[1:], other.seconds[1:], strict=True)])

    def gap_to(self, other: "Run") -> float | None:
        """None for the same bits, or else the distance between the final weights over the distance travelled."""
        return None if self.digest == other.digest else math.dist(self.moves, other.moves) / math.hypot(*other.moves)


def race(
    contenders: Mapping[str, Contender], device: str, *, turns: int, steps: int, together: bool = False
) -> dict[str, Run]:
    """Give each contender `turns` turns of `steps` batches, in a new order each round.

    A machine's speed drifts within a long step. So with `together`, where CPU time is what counts and processes
    can be pinned, all take each turn at once on one core, which the system hands round every few milliseconds.
    """
    together = together and device == "cpu" and hasattr(os, "sched_setaffinity")
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(_started(contender, device=device, turns=turns, steps=steps))
            for name, contender in contenders.items()
        }
        order, shuffle = list(runners.values()), random.Random(0).shuffle
        for runner in order:
            runner.listen()
            if together:
                os.sched_setaffinity(runner.news, {max(os.sched_getaffinity(0))})
        for _ in range(turns):
            shuffle(order)
            for group in [order] if together else [[runner] for runner in order]:
                _take_turn(group)
        return {name: runner.finish(contenders[name].faulty) for name, runner in runners.items()}


def _take_turn(group: Sequence["_Runner"]) -> None:
    for runner in group:
        print(file=runner.process.stdin, flush=True)
    for runner in group:
        runner.listen()


@dataclass
class _Runner:
    process: subprocess.Popen[str]
    errors: IO[str]
    news: Any = None
    """The last thing that it said: its process id while it waits, and its results at the end."""

    def listen(self) -> None:
        assert self.process.stdout is not None
        try:
            self.news = json.loads(self.process.stdout.readline())
        except json.JSONDecodeError:
            raise self._failure(self.process.communicate()[0]) from None

    def finish(self, faulty: bool) -> Run:
        before = children_seconds()
        output, _ = self.process.communicate()
        if self.process.returncode and not faulty:
            raise self._failure(output)
        return Run(**self.news, command_seconds=children_seconds() - before)

    def _failure(self, output: str) -> SystemExit:
        self.errors.seek(0)
        return SystemExit(f"A contender failed: {self.process.args!r}\n{output}{self.errors.read()}")


@contextmanager
def _started(contender: Contender, **plan: Any) -> Iterator[_Runner]:
    job = json.dumps({"way": contender.way, "workload": contender.workload, **plan})
    python = [*_GRADTIGHT, *contender.under] if contender.under else [sys.executable]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*python, "-m", "benchmarks.runner", job],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        yield _Runner(process, errors)


def children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
