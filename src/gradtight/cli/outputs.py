"""Where reports go. A path is checked before the work, and a file is replaced only whole."""

import argparse
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from gradtight.errors import GradtightError

_KINDS = {"json": "JSON", "html": "one self-contained page", "sarif": "SARIF 2.1.0, for code scanning"}


def add_to(parser: argparse.ArgumentParser, *kinds: str) -> None:
    for kind in kinds:
        parser.add_argument(f"--{kind}", type=Path, metavar="PATH", help=f"also write the report as {_KINDS[kind]}")


def checked(options: argparse.Namespace, inputs: Iterable[Path], what: str) -> dict[str, Path]:
    """The path for each kind that was asked for. `what` describes the `inputs`, which must not be written over."""
    paths: dict[str, Path] = {kind: path for kind in _KINDS if (path := getattr(options, kind, None))}
    taken = {_identity(path): what for path in inputs}
    for kind, path in paths.items():
        try:
            _check(path, taken.get(_identity(path)))
        except OSError as error:
            raise _refusal(path, error) from error
        taken[_identity(path)] = f"also given to --{kind}"
    return paths


def show(text: str, stream: TextIO) -> None:
    """A reader that leaves early, as `head` does, costs neither the report files nor the exit status."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        # Or Python's own flush at exit would fail on what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(path: Path, text: str) -> None:
    # A file name that is not UTF-8 holds surrogates.
    data = text.encode(errors="backslashreplace")
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)  # a program may empty its own output folder
        with tempfile.TemporaryDirectory(prefix=".gradtight-", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(data)
            partial.replace(path)
    except OSError as error:
        raise _refusal(path, error) from error


def _check(path: Path, use: str | None) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise GradtightError(f"cannot write {path}: give a file in a folder that exists")
    # As in `--html train.py config.yaml`, where the path was forgotten.
    if use or path.suffix == ".py":
        raise GradtightError(f"{path} is {use or 'a Python script'}: choose another name for the report")
    if path.exists() and not os.access(path, os.W_OK):
        raise GradtightError(f"cannot write {path}: it is read-only")
    if not _is_stream(path):
        tempfile.TemporaryFile(dir=path.parent).close()


def _is_stream(path: Path) -> bool:
    """A link, a pipe or a device such as /dev/stdout is written through, not replaced."""
    return path.is_symlink() or (path.exists() and not path.is_file())


def _identity(path: Path) -> object:
    """Equal for two names of one file. An input may be any word of a command line, and so no valid path."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _refusal(path: Path, error: OSError) -> GradtightError:
    return GradtightError(f"cannot write {path}: {error.strerror}")
