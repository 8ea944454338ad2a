"""Every call of `torch.cuda` that capture makes. The tests put a stand-in for a CPU in its place."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gradtight._torch.autograd import end_allocating_to_pool

_WAIT_WARNING = "called a synchronizing CUDA operation"
# Under "global", a DataLoader's thread that pins memory would break the capture.
_ERROR_MODE = "thread_local"
_POOLS_OF_ROOM = 2.2  # the pool itself, as much again for an eager step, and a margin for fragments


class CudaDevice:
    """One GPU, with a stream for capturing and a memory pool that all graphs share."""

    rate_dtype = torch.float32  # of a fused optimizer's tensor `lr`

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.cuda.default_generators[device.index]
        self._stream = torch.cuda.Stream(device)
        self._pool_bytes = 0
        self.renew_pool()

    @classmethod
    def of(cls, device: torch.device) -> "CudaDevice | None":
        return cls(device) if device.type == "cuda" else None

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device

    def modes(self) -> tuple[object, ...]:
        """The global settings that choose kernels, which a graph would go on using."""
        backends: Any = torch.backends
        return (
            backends.cuda.matmul.fp32_precision,
            backends.cudnn.conv.fp32_precision,
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.mem_efficient_sdp_enabled(),
            backends.cuda.cudnn_sdp_enabled(),
            backends.cudnn.enabled,
            backends.cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
        )

    def renew_pool(self) -> None:
        """A pool cannot be used again once its last graph has gone."""
        if self._pool_bytes:
            gc.collect()  # so that the old pool's memory is free now
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0

    def has_room_for_an_eager_step(self) -> bool:
        """It needs about as much memory as the graphs' pool has, and cannot use that."""
        if not self._pool_bytes:
            return True
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached >= _POOLS_OF_ROOM * self._pool_bytes

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and autograd and cuBLAS remember the stream that they warmed up on."""
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextmanager
    def reporting_waits(self, report: Callable[[], None]) -> Iterator[None]:
        """Inside, `report` is called whenever the host has waited for the device, as in `torch.linalg.inv`."""
        before, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

        def sort(message: Warning | str, *arguments: Any, **options: Any) -> None:
            if _WAIT_WARNING in str(message):
                report()
            else:
                show(message, *arguments, **options)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", f".*{_WAIT_WARNING}")
            warnings.showwarning = sort
            try:
                torch.cuda.set_sync_debug_mode("warn")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    @contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        """Inside `side_stream`. It gives the function that replays the block, which itself executes nothing."""
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            if gc.isenabled():  # freeing an old graph in the middle of a capture would break it
                stack.callback(gc.enable)
                gc.disable()
            stack.enter_context(torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode=_ERROR_MODE))
            reserved = torch.cuda.memory_reserved(self.device)
            yield graph.replay
        self._pool_bytes += max(0, torch.cuda.memory_reserved(self.device) - reserved)

    def recover(self) -> None:
        """After a failed capture, once `side_stream` has put the stream back.

        Where CUDA has given a capture up, torch's allocator and generator still believe in it, and the next random
        number raises. A capture that ends well sets the generator right.
        """
        with suppress(RuntimeError):  # it has ended already
            end_allocating_to_pool(self.device.index, self._pool)
        self.renew_pool()
        with self.side_stream(), self.capturing():
            torch.zeros((), device=self.device)
        self.renew_pool()
