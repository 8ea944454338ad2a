"""Finding the usable files in a folder as people have it, and writing files whole."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from gradtight import GradtightError, GradtightWarning
from gradtight.recipes import replicas

T = TypeVar("T")


class BrokenFileError(GradtightError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} cannot be read ({str(reason).rstrip('.')})")

    def report(self) -> None:
        """Python shows a warning once, however often the file is met."""
        warnings.warn(f"{self}, and is skipped.", GradtightWarning, stacklevel=1)


def find(folder: Path) -> list[Path]:
    """Every visible file below `folder`, in an order that is the same everywhere. A run's own samples are no data."""
    if not folder.is_dir():
        raise GradtightError(f"--data {folder} is not a folder.")
    found = []
    visited = set()  # links are followed, but not in circles
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_report_folder):
        place = Path(parent).resolve()
        if place in visited:
            folders.clear()
            continue
        visited.add(place)
        is_run = "checkpoints" in folders and "metrics.jsonl" in names
        folders[:] = [name for name in _visible(folders) if not (is_run and name == "samples")]
        found += [Path(parent, name) for name in _visible(names)]
    return found


def readable(paths: Iterable[Path], read: Callable[[Path], T]) -> Iterator[T]:
    """What `read` gives for each file. Broken files are named and skipped."""
    for path in tqdm(paths, "reading", unit=" files", delay=2, leave=False, disable=None):
        try:
            yield read(path)
        except BrokenFileError as error:
            if replicas.rank() == 0:  # every rank reads the same list
                error.report()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only when the writing is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _report_folder(error: OSError) -> None:
    BrokenFileError(Path(error.filename), error.strerror).report()
