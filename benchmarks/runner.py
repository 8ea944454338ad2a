"""One process in a race: `python -m benchmarks.runner JOB`. It trains only while it holds the baton.

A line on standard input hands it the baton, and a line of JSON on standard output hands it back.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

import psutil
import torch

from benchmarks import ways, workloads
from gradtight.recipes.loader import Batch

_SAMPLED_WEIGHTS = 10_000


class Turns:
    """A loader that stops between turns, which interleaves even those loops that a framework owns."""

    def __init__(self, gan: workloads.Gan, turns: int, steps: int) -> None:
        self.batches, self.device, self.turns, self.steps = gan.batches, gan.device, turns, steps
        self.seconds: list[float] = []
        self.resident: list[int] = []
        self._started: float | None = None

    def __len__(self) -> int:
        return self.turns * self.steps

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self.turns):
            self.end_turn()
            _say(os.getpid())
            if not sys.stdin.readline():
                sys.exit("The race was called off.")
            self._started = self._clock()
            yield from islice(self.batches, self.steps)

    def end_turn(self) -> None:
        if self._started is not None:
            self.seconds.append(self._clock() - self._started)
            self.resident.append(psutil.Process().memory_info().rss)
            if len(self.seconds) == 1 and self.device.type == "cuda":  # cuDNN has tried algorithms with huge workspaces
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(self.device)

    def _clock(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def run(way: str, workload: dict[str, Any], device: str, turns: int, steps: int) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True  # as the papers' own code has it
    gan = workloads.build(device=device, **workload)
    before, loader = gan.weights(), Turns(gan, turns, steps)
    ways.load(way)(gan, loader)
    loader.end_turn()  # a loop that knows its loader's length does not ask it for more
    reserved = torch.cuda.max_memory_reserved(gan.device) if gan.device.type == "cuda" else 0
    after = gan.weights()
    return {
        "seconds": loader.seconds,
        "resident": loader.resident,
        "reserved": reserved,
        "replays": gan.replays,
        "digest": hashlib.sha256(after.numpy().data).hexdigest(),
        "moves": (after - before)[:: len(after) // _SAMPLED_WEIGHTS + 1].tolist(),
    }


def _say(news: object) -> None:
    print(json.dumps(news), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        _say(run(**json.loads(sys.argv[1])))
    sys.stdin.read()  # ending now would take the machine from those who still have a turn
