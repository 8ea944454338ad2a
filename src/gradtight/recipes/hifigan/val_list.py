"""The file behind `--val-list`: one recording a line."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from gradtight import GradtightError

_FORM = "a line is a file's name, which a | or a tab parts from anything else"
MOST_BYTES = 100_000_000  # half a million lines with transcripts


def read(listed: Path, folder: Path, paths: list[Path]) -> set[Path]:
    """Those of `paths` that the list names, by any end of their path, with or without the extension.

    Whatever follows a `|` or a tab is a transcript, as in LJ Speech's lists.
    """
    by_name = defaultdict(list)
    for path in paths:
        for name in {path.name, path.stem}:
            by_name[_plain(name)].append(path)

    chosen = set()
    for number, line in enumerate(_lines(listed), 1):
        if line.strip():
            name = line.strip().replace("\t", "|").partition("|")[0].strip().strip('"')
            wanted = _plain(name)
            matches = _matches(wanted, by_name[PurePosixPath(wanted.name)], folder)
            if len(matches) != 1:
                found = f"both {matches[0]} and {matches[1]}" if matches else f"no recording in {folder} ({_FORM})"
                raise GradtightError(f"{listed}, line {number}: {name!r:.200} names {found}.")
            chosen.add(matches[0])
    return chosen


def _lines(listed: Path) -> list[str]:
    try:
        with listed.open("rb") as file:
            stored = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise GradtightError(f"--val-list {listed} cannot be read ({error.strerror}).") from None
    if len(stored) > MOST_BYTES:
        raise GradtightError(f"--val-list {listed} is past the limit of {MOST_BYTES // 10**6} MB.")
    try:
        if b"\0" not in stored:  # as UTF-16 has, and no file's name
            return re.split(r"\r\n?|\n", stored.decode("utf-8-sig"))
    except UnicodeDecodeError:
        pass
    raise GradtightError(f"--val-list {listed} is not UTF-8 text: save it as UTF-8.")


def _matches(wanted: PurePosixPath, namesakes: list[Path], folder: Path) -> list[Path]:
    """A path from `folder` or from the root is taken at its word. Anything else may be the end of one."""
    exact = (folder / wanted.parent).resolve()
    return [path for path in namesakes if _plain(path.parent.resolve()) == _plain(exact)] or [
        path for path in namesakes if _ends_with(_plain(path.absolute().parent), wanted.parent)
    ]


def _ends_with(path: PurePosixPath, end: PurePosixPath) -> bool:
    return path.parts[len(path.parts) - len(end.parts) :] == end.parts


def _plain(name: str | Path) -> PurePosixPath:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    return PurePosixPath(unicodedata.normalize("NFC", str(name)).replace("\\", "/"))
