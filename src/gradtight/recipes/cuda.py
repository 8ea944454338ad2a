"""What the recipes do to go faster on a CUDA GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

Results = TypeVar("Results", bound=Sequence[Sequence[Tensor]])


@contextmanager
def tuned_convolutions(enabled: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape, and keep the fastest.

    Another process may choose others, which round differently. So not where a program has asked for repeatable bits.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = enabled and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


def side_by_side(jobs: Sequence[Callable[[], Results]], inputs: Sequence[Tensor]) -> list[Results]:
    """Run each job on a stream of its own, as autograd then does their backwards. They share only the `inputs`.

    The allocator hands freed memory straight back to the stream that it came from, so it is told of each tensor that
    crosses to another.
    """
    device = inputs[0].device
    main, streams = torch.cuda.current_stream(device), [_stream(device, place) for place in range(len(jobs))]
    results = []
    for job, stream in zip(jobs, streams, strict=True):
        stream.wait_stream(main)
        for tensor in inputs:
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            results.append(job())
    for result, stream in zip(results, streams, strict=True):
        main.wait_stream(stream)
        for tensor in chain.from_iterable(result):
            tensor.record_stream(main)
    return results


@cache
def _stream(device: torch.device, place: int) -> torch.cuda.Stream:
    """Always the same one, for each stream has memory of its own."""
    return torch.cuda.Stream(device)
