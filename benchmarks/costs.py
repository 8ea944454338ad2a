"""Counting a piece of work's arithmetic and memory, which unlike its time are the same in every run."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode


@dataclass
class Count:
    value: int = 0
    """Known once the block has ended."""


@contextmanager
def flops() -> Iterator[Count]:
    """In convolutions and matrix products."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        counter.mod_tracker.__exit__()  # its hooks ask for gradients of their own, which `backward(inputs=)` refuses
        yield (count := Count())
        counter.mod_tracker.__enter__()
    count.value = counter.get_total_flops()


def _convolution_backward(grad: torch.Size, input: torch.Size, weight: torch.Size, *options: Any, **_: Any) -> int:
    """Each of the two gradients costs what the forward does. torch's own formula leaves out the groups."""
    transposed, wanted = options[4], options[7]
    shape = input if transposed else grad
    return 2 * shape[0] * math.prod(shape[2:]) * math.prod(weight) * int(sum(wanted[:2]))


@contextmanager
def peak_bytes(device: str) -> Iterator[Count]:
    """The most that torch's allocator holds at once for tensors and workspaces made in the block."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield (count := Count())
    # The trace is the profiler's only public record of single allocations.
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event.get("name") == "[memory]"]
    on_cpu = torch.device(device).type == "cpu"
    changes = [event["args"] for event in sorted(events, key=lambda event: event["ts"])]
    count.value = _peak(change for change in changes if (change["Device Type"] == 0) == on_cpu)


def _peak(changes: Iterable[dict[str, int]]) -> int:
    """Blocks are followed by address, as the release of an older one must not count."""
    blocks: dict[int, int] = {}
    held = peak = 0
    for change in changes:
        if change["Bytes"] > 0:
            blocks[change["Addr"]] = change["Bytes"]
            held += change["Bytes"]
            peak = max(peak, held)
        else:
            held -= blocks.pop(change["Addr"], 0)
    return peak
