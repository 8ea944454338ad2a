"""Run a command with a watcher in each of its Python processes. Nothing here imports torch."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError
from gradtight.launch.census import Census
from gradtight.launch.signals import SignalRelay
from gradtight.launch.stopping import wait_or_stop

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
    """Why some process was not watched, or its watcher failed."""
    unfinished: list[str]
    """How training processes or threads failed or vanished, where the command's status does not tell of it."""
    absent: list[str]
    """A sentence for each job that trained with ranks that were not under this command."""


def launch(
    command: Sequence[str],
    watcher: str,
    folder: Path,
    *,
    steps: int | None = None,
    settings: Mapping[str, Any] | None = None,
    meanwhile: Callable[[list[Path]], object] = lambda outputs: None,
) -> Outcome:
    """Run `command` to its end, or for `steps` optimizer steps, on this process's own standard streams.

    `watcher` names a function as `module:function`. Each process that imports torch calls it with its
    `gradtight.launch.process.Process`, and gets a `Watcher`. `folder` is an empty folder for their files.
    `meanwhile` is called often, with the files that they have written so far.
    """
    plan = {"watcher": watcher, "steps": steps, "settings": dict(settings or {})}
    (folder / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
    census = Census(folder)

    def look() -> None:
        census.look(child.pid)
        meanwhile(_outputs(folder))

    with SignalRelay() as relay:
        child = relay.child = _start(command, folder)
        stopped = wait_or_stop(child, folder, look)
        returncode = child.wait()
    problems = [line for lines in _told(folder, "problem").values() for line in lines]
    return Outcome(
        returncode=0 if stopped else returncode,
        stopped=stopped,
        interrupted=relay.interrupted,
        outputs=_outputs(folder),
        problems=list(dict.fromkeys(problems + census.problems())),
        unfinished=[] if returncode and not stopped else _unfinished(folder),
        absent=_absent(folder),
    )


def _outputs(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.output"))


def _told(folder: Path, kind: str) -> dict[str, list[str]]:
    """The lines that `Process` has written, by process id."""
    return {path.stem: path.read_text(encoding="utf-8").splitlines() for path in sorted(folder.glob(f"*.{kind}"))}


def _unfinished(folder: Path) -> list[str]:
    """The command's own status hides these, as in `python train.py | tee log`."""
    ends = _told(folder, "finished")
    errors = dict.fromkeys(error for lines in _told(folder, "failed").values() for error in lines)
    sentences = [f"a training process failed with {error}" for error in errors]
    if any(len(begun) > len(ends.get(pid, [])) for pid, begun in _told(folder, "training").items()):
        sentences.append("a training process was killed or outlived the command: wait for it, or end it by SIGTERM")
    return sentences


def _absent(folder: Path) -> list[str]:
    present = {line for lines in _told(folder, "joined").values() for line in lines}
    sizes = {int(size) for lines in _told(folder, "training").values() for size in lines}
    sentences = []
    for size in sorted(sizes - {1}):
        if missing := sum(f"{rank} of {size}" not in present for rank in range(size)):
            sentences.append(f"{missing} of {size} ranks ran out of sight: start all ranks under this one command")
    return sentences


def _start(command: Sequence[str], folder: Path) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "GRADTIGHT_LAUNCH": str(folder.resolve())}
    try:
        # Descriptors that the shell opened for the program, as in `--config <(...)`, stay open.
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise GradtightError(f"cannot run {command[0]}: {error.strerror}") from error
