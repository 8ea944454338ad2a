"""Find the processes of a program that run torch without a watcher. Nothing here imports torch."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

# Importing torch and making an optimizer takes over a second, so no training fits between two rounds.
ROUND_SECONDS = 0.2
# The library behind `import torch`, on any system. Torch's own helper programs do not load it.
TORCH_LIBRARY = "torch_python."


class Census:
    """Tells processes apart by the files that they have mapped: torch's library, and the watcher's badge."""

    def __init__(self, folder: Path) -> None:
        # `boot/sitecustomize.py` maps it before torch loads. Only a file with contents can be mapped.
        self._badge = folder.resolve() / "badge"
        self._badge.write_text("watched", encoding="utf-8")
        self._family: set[psutil.Process] = set()
        # An exec keeps the process and changes its command.
        self._watched: set[tuple[psutil.Process, tuple[str, ...]]] = set()
        self._unwatched: dict[tuple[psutil.Process, tuple[str, ...]], str] = {}
        self._next_round = 0.0

    def look(self, root: int) -> None:
        """Call it often while the program runs."""
        # macOS does not tell which files a process has mapped.
        if time.monotonic() < self._next_round or not hasattr(psutil.Process, "memory_maps"):
            return
        self._family = self._with_descendants(root)
        self._watched = {key for key in self._watched if key[0] in self._family}
        for process in self._family:
            with suppress(psutil.Error, OSError):
                self._examine(process)
        self._next_round = time.monotonic() + ROUND_SECONDS

    def problems(self) -> list[str]:
        return [
            f"{name} ran torch unwatched: start it without `env -i`, `python -I`, `-E` or `-S`, "
            "and add to PYTHONPATH instead of replacing it"
            for name in self._unwatched.values()
        ]

    def _with_descendants(self, root: int) -> set[psutil.Process]:
        """A process stays in the family once its parent has ended."""
        found: set[psutil.Process] = set()
        with suppress(psutil.Error):
            found = {psutil.Process(root), *psutil.Process(root).children(recursive=True)}
        for orphan in self._family - found:
            with suppress(psutil.Error):
                if orphan not in found and orphan.is_running():
                    found |= {orphan, *orphan.children(recursive=True)}
        return found

    def _examine(self, process: psutil.Process) -> None:
        key = process, tuple(process.cmdline())
        if key in self._watched:
            return
        files = _mapped(process)
        if self._badge in files:
            self._watched.add(key)
            self._unwatched.pop(key, None)
        # The list of a process that is just ending can break off before the badge, so it is read again.
        elif key not in self._unwatched and _has_torch(files) and _has_torch(_mapped(process)):
            # The other arguments may hold secrets.
            scripts = [Path(word).name for word in key[1] if word.endswith(".py") and " " not in word]
            self._unwatched[key] = " ".join([f"the process `{process.name()}", *scripts[:1]]) + "`"


def _mapped(process: psutil.Process) -> set[Path]:
    return {Path(region.path) for region in process.memory_maps()}


def _has_torch(files: set[Path]) -> bool:
    return any(TORCH_LIBRARY in file.name for file in files)
