"""Finding the files in a folder as people have it."""

import errno
import os
import re
from pathlib import Path

from gradtight import GradtightError

# Data sets nest a few folders deep. Paths some hundreds deep are too long for the system to open.
DEEPEST = 100
# The names that a run gives to the files in its `samples` folder.
SAMPLE_NAME = re.compile(r"step-\d{7,}\.(png|wav)|real\.wav|curves\.png")
# File systems keep these at the top of a disk, closed to users.
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")
# What macOS leaves in place of a file that it has moved to iCloud.
_PLACEHOLDER = re.compile(r"\.(.+)\.icloud")


def find(folder: Path) -> list[Path]:
    """Every visible file below `folder`, in an order that is the same everywhere. A run's own samples are no data."""
    if not folder.is_dir():
        raise GradtightError(f"--data {folder} is not a folder.")
    found = []
    visited = set()  # links are followed, but not in circles
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        here = Path(parent)
        if (place := here.resolve()) in visited:
            folders.clear()
            continue
        visited.add(place)
        if len(here.parts) - len(folder.parts) > DEEPEST:
            raise GradtightError(f"{folder} has folders nested more than {DEEPEST} deep, which is the limit.")
        folders[:] = _visible(folders)
        # Listed by their own names, such files count as missing and not as hidden.
        names = list({*names, *(match[1] for match in map(_PLACEHOLDER.fullmatch, names) if match)})
        if _holds_samples(here):
            names = [name for name in names if not SAMPLE_NAME.fullmatch(name)]
        found += [here / name for name in _visible(names)]
    for path in found:
        if not path.suffix:
            _check_link(path)
    return found


def is_in_icloud(path: Path) -> bool:
    return os.path.lexists(path.parent / f".{path.name}.icloud")


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in _SYSTEM_FOLDERS)


def _holds_samples(folder: Path) -> bool:
    run = folder.parent
    return folder.name == "samples" and (run / "checkpoints").is_dir() and (run / "metrics.jsonl").exists()


def _check_link(path: Path) -> None:
    """A link to a folder on a disk that is not mounted looks like one file, and may stand for any number."""
    try:
        path.stat()
    except OSError as error:
        if error.errno != errno.ELOOP:  # a link to itself stands for nothing
            _refuse_folder(error)


def _refuse_folder(error: OSError) -> None:
    raise GradtightError(
        f"{error.filename} cannot be opened ({error.strerror}), and may hold data: restore it, or move it away."
    )
