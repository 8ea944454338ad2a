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

from gradtight.training.fit.data.sources import parts_of

# Besides Ctrl-C and SIGTERM: a closed terminal, and what Slurm, LSF and Grid Engine send before they end a job.
NOTICES = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]


@contextmanager
def masked_worker_signals(source: object) -> Iterator[None]:
    """Workers that start within the block ignore Ctrl-C, and obey only this process's SIGTERM."""
    loaders = [part for part in parts_of(source).values() if isinstance(part, DataLoader) and part.num_workers]
    starts = [loader.worker_init_fn for loader in loaders]
    for loader, start in zip(loaders, starts, strict=True):
        loader.worker_init_fn = partial(_start_masked, start, os.getpid())
    try:
        yield
    finally:
        for loader, start in zip(loaders, starts, strict=True):
            loader.worker_init_fn = start


def _start_masked(start: Callable[[int], None] | None, trainer: int, worker: int) -> None:
    """`trainer` need not be the worker's parent, which may be a fork server."""
    for number in (signal.SIGINT, *NOTICES):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # Nothing else tells who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_told, args=(trainer,), daemon=True).start()
    if start is not None:
        start(worker)


def _exit_when_told(trainer: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer:
        pass
    os._exit(0)
