"""End a whole program, quietly, once its processes have taken the steps asked for."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.05
# How long the first process to arrive waits for the rest, which may be on other machines or never come.
STRAGGLER_SECONDS = 15
TERMINATE_SECONDS = 5
SHOW_CURSOR = "\x1b[?25h"


def wait_or_stop(child: subprocess.Popen[bytes], folder: Path, meanwhile: Callable[[], object]) -> bool:
    """Wait until `child` ends by itself (False), or end it when its watchers have stopped (True)."""
    while not _pids(folder, "stopped"):
        if child.poll() is not None:
            return False
        meanwhile()
        time.sleep(POLL_SECONDS)
    _wait_until(lambda: _all_arrived(folder), STRAGGLER_SECONDS)
    _end_tree(child.pid, _pids(folder, "stopped"), _pids(folder, "training"))
    if sys.stderr.isatty():
        # A progress bar was cut off in mid-line, perhaps with the cursor hidden.
        print(SHOW_CURSOR, file=sys.stderr)
    return True


def _pids(folder: Path, state: str) -> set[int]:
    return {int(path.stem) for path in folder.glob(f"*.{state}")}


def _all_arrived(folder: Path) -> bool:
    world_sizes = [path.read_text(encoding="utf-8") for path in folder.glob("*.stopped")]
    if not all(world_sizes) or len(world_sizes) < max(map(int, world_sizes)):
        return False
    return not any(map(psutil.pid_exists, _pids(folder, "training") - _pids(folder, "stopped")))


def _end_tree(root: int, stopped: set[int], training: set[int]) -> None:
    tree: list[psutil.Process] = []
    supervisors: set[int] = set()
    with suppress(psutil.NoSuchProcess):
        tree = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    for pid in stopped:
        with suppress(psutil.NoSuchProcess):
            supervisors.update(parent.pid for parent in psutil.Process(pid).parents())
    # A supervisor such as torchrun would report a failure or restart the job, and one rank would report
    # the loss of another. So these are all frozen before any of them dies.
    done = [process for process in tree if process.pid in stopped | (supervisors - training)]
    _each(psutil.Process.suspend, done)
    _each(psutil.Process.kill, done)
    _each(psutil.Process.terminate, tree)
    _wait_until(lambda: not any(map(_is_alive, tree)), TERMINATE_SECONDS)
    _each(psutil.Process.kill, tree)


def _each(action: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            action(process)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
