"""Timing by turns. Each contender has a process of its own, and one runs at a time, so all meet the same machine."""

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


@dataclass(frozen=True)
class Run:
    seconds: list[float]
    """Of each turn."""
    resident: list[int]
    """The process's bytes in memory after each turn."""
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


def race(contenders: Mapping[str, Contender], device: str, *, turns: int, steps: int) -> dict[str, Run]:
    """Give each contender `turns` turns of `steps` batches, in a new order each round."""
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(_started(contender, device=device, turns=turns, steps=steps))
            for name, contender in contenders.items()
        }
        for runner in runners.values():
            runner.listen()
        order, shuffle = list(runners.values()), random.Random(0).shuffle
        for _ in range(turns - 1):
            shuffle(order)
            for runner in order:
                runner.take_turn()
        return {name: runner.finish() for name, runner in runners.items()}


@dataclass
class _Runner:
    process: subprocess.Popen[str]
    errors: IO[str]

    def listen(self) -> Any:
        assert self.process.stdout is not None
        try:
            return json.loads(self.process.stdout.readline())
        except json.JSONDecodeError:
            self.process.communicate()
            self.errors.seek(0)
            raise SystemExit(f"A contender failed: {self.process.args}\n{self.errors.read()}") from None

    def take_turn(self) -> Any:
        print(file=self.process.stdin, flush=True)
        return self.listen()

    def finish(self) -> Run:
        """Take the last turn, and wait until the command has ended."""
        result, before = self.take_turn(), _children_seconds()
        self.process.communicate()
        return Run(**result, command_seconds=_children_seconds() - before)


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


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
