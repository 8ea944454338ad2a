"""Keeping a DataLoader's workers alive until a signalled run has saved.

Terminals, torchrun and Slurm signal every process of a job, and torch raises at once when a worker dies.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch.utils.data import DataLoader

from gradtight.training.data.sources import parts_of


@contextmanager
def shielded_workers(source: object) -> Iterator[None]:
    """Workers that start within the block ignore Ctrl-C, and obey only their parent's SIGTERM."""
    loaders = [part for part in parts_of(source).values() if isinstance(part, DataLoader) and part.num_workers]
    starts = [loader.worker_init_fn for loader in loaders]
    for loader, start in zip(loaders, starts, strict=True):
        loader.worker_init_fn = partial(_start_shielded, start)
    try:
        yield
    finally:
        for loader, start in zip(loaders, starts, strict=True):
            loader.worker_init_fn = start


def _start_shielded(start: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # Nothing else tells who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_told, args=(os.getppid(),), daemon=True).start()
    if start is not None:
        start(worker)


def _exit_when_told(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
