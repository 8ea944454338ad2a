"""What may train beside an audit or a recording of this process alone."""

import shutil
import subprocess
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch import distributed

from gradtight.launch.exits import loads_data
from gradtight.launch.threads import TrainingThreads, failure_of
from gradtight.probe.hooks import Hooks


class Surroundings:
    """Notices, until `close`, what a watcher of this process alone misses: other processes, and a thread's failure."""

    def __init__(self) -> None:
        self.other_ranks = _has_other_ranks()
        self.children = False
        self.failures: list[str] = []
        # An error here comes of arguments that `Popen` is about to refuse.
        self._hooks = Hooks(failed=lambda error: None)
        self._hooks.around(BaseProcess, "start", self._child_starts)
        self._hooks.around(subprocess.Popen, "__init__", self._command_starts)
        self.threads = TrainingThreads(self._hooks, self._thread_failed)

    def close(self) -> None:
        self.other_ranks |= _has_other_ranks()
        self._hooks.close()

    def _thread_failed(self, error: BaseException) -> None:
        self.failures.append(f"a training thread failed with {failure_of(error)}")

    def _child_starts(self, child: BaseProcess) -> None:
        self.children |= not loads_data(child)

    def _command_starts(self, _: object, args: Any, *rest: Any, **options: Any) -> None:
        """Python's own folder also holds `torchrun` and its kin. A shell may run anything."""
        program = shutil.which(args[0] if isinstance(args, list | tuple) else args)
        beside_python = program is not None and Path(program).parent == Path(sys.executable).parent
        self.children |= beside_python or bool(options.get("shell"))


def _has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
