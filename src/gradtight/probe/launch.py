"""Run a command with a watcher in each of its Python processes. Nothing here imports torch."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError
from gradtight.probe.relay import SignalRelay
from gradtight.probe.stopping import wait_or_stop

BOOT = Path(__file__).parent / "boot"


@dataclass(frozen=True)
class Outcome:
    returncode: int
    """The command's exit status: minus the signal that killed it, and 0 if it was stopped."""
    stopped: bool
    """It was ended because it had taken the steps asked for."""
    interrupted: bool
    """It was sent Ctrl-C, or another signal that asks a program to end."""
    outputs: list[Path]
    """The files that watchers wrote, from the oldest process to the youngest."""
    problems: list[str]
    """Why some process was not watched, or not to its end."""


def launch(
    command: Sequence[str],
    watcher: str,
    folder: Path,
    *,
    steps: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Outcome:
    """Run `command` to its end, or for `steps` optimizer steps, on this process's own standard streams.

    `watcher` names a function as `module:function`. Each process that imports torch calls it with its
    `gradtight.probe.process.Process`, and gets a `Watcher`. `folder` is an empty folder for their files.
    """
    plan = {"watcher": watcher, "steps": steps, "settings": dict(settings or {})}
    (folder / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
    with SignalRelay() as relay:
        child = relay.child = _start(command, folder)
        stopped = steps is not None and wait_or_stop(child, folder)
        returncode = child.wait()
    problems = (path.read_text(encoding="utf-8").splitlines() for path in sorted(folder.glob("*.problem")))
    return Outcome(
        returncode=0 if stopped else returncode,
        stopped=stopped,
        interrupted=relay.interrupted,
        outputs=sorted(folder.glob("*.output")),
        problems=list(dict.fromkeys(line for lines in problems for line in lines)),
    )


def _start(command: Sequence[str], folder: Path) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "GRADTIGHT_LAUNCH": str(folder.resolve())}
    try:
        # Descriptors that the shell opened for the program, as in `--config <(...)`, stay open.
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise GradtightError(f"cannot run {command[0]}: {error.strerror}") from error
