"""The processes that may train beside an audit of this process alone."""

import shutil
import subprocess
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch import distributed

from gradtight.launch.exits import loads_data
from gradtight.probe.hooks import Hooks


class OtherProcesses:
    """Notices other ranks, and Python processes that are started before `close`."""

    def __init__(self) -> None:
        self._found = _has_other_ranks()
        # An error here comes of arguments that `Popen` is about to refuse.
        self._hooks = Hooks(failed=lambda error: None)
        self._hooks.around(BaseProcess, "start", self._child_starts)
        self._hooks.around(subprocess.Popen, "__init__", self._command_starts)

    def close(self) -> None:
        self._found |= _has_other_ranks()
        self._hooks.close()

    def unchecked(self) -> list[str]:
        return ["other ranks or child processes, which only `gradtight audit` sees"] if self._found else []

    def _child_starts(self, child: BaseProcess) -> None:
        self._found |= not loads_data(child)

    def _command_starts(self, _: object, args: Any, *rest: Any, **options: Any) -> None:
        """Python's own folder also holds `torchrun` and its kin. A shell may run anything."""
        program = shutil.which(args[0] if isinstance(args, list | tuple) else args)
        beside_python = program is not None and Path(program).parent == Path(sys.executable).parent
        self._found |= beside_python or bool(options.get("shell"))


def _has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
