"""Run a function on real gloo ranks on loopback, forked from one server that has imported torch."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_FORKSERVER = multiprocessing.get_context("forkserver")
# The first optimizer of a process imports torch._dynamo, which takes seconds.
_FORKSERVER.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "torch.distributed.fsdp"])


@dataclass
class Outcome:
    """How one rank ended: with its function's value, a traceback, or only an exit code (-N for signal N)."""

    exit_code: int
    value: Any = None
    error: str | None = None


def on_ranks(count, function, *args, timeout=300):
    """Each rank's `function(*args)`, in order. The function is a module-level one, and its result pickles."""
    outcomes = outcomes_on_ranks(count, function, *args, timeout=timeout)
    failures = [f"rank {i}: {o.error or o.exit_code}" for i, o in enumerate(outcomes) if o.exit_code]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def outcomes_on_ranks(count, function, *args, timeout=300):
    """Like `on_ranks`, for ranks that may raise or be killed. One rank runs without a process group."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _FORKSERVER.Process(target=_be_rank, args=(rank, count, folder, function, args)) for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            hung = [i for i, p in enumerate(processes) if not wait([p.sentinel], deadline - time.monotonic())]
        finally:
            for process in processes:
                _end(process)
        outcomes = [_outcome(process, folder / f"{rank}.pt") for rank, process in enumerate(processes)]
    assert not hung, f"ranks {hung} hang. " + "\n".join(o.error for o in outcomes if o.error)
    return outcomes


def _end(process):
    if process.is_alive():
        process.kill()
        process.join()


def _outcome(process, path):
    return Outcome(process.exitcode, **(torch.load(path, weights_only=False) if path.exists() else {}))


def _be_rank(rank, count, folder, function, args):
    multiprocessing.set_start_method("fork", force=True)  # for a DataLoader's workers
    torch.set_num_threads(1)
    gc.freeze()  # or each search for wrappers would go through all that was imported
    try:
        if count > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            store = dist.FileStore(str(folder / "store"), count)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
            dist.barrier()
        torch.save({"value": function(*args)}, folder / f"{rank}.pt")
    except BaseException as error:
        torch.save({"error": traceback.format_exc()}, folder / f"{rank}.pt")
        sys.exit(error.code if isinstance(error, SystemExit) else 1)
