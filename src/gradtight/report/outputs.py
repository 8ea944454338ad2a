"""Where reports go. A path is checked before the work, and only an older report is replaced, by a whole one."""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from gradtight.atomic import replacing
from gradtight.errors import GradtightError

_KINDS = {"json": "JSON", "html": "one self-contained page", "sarif": "SARIF 2.1.0, for code scanning"}
# How each kind of report begins, in every version: the audit's and the diff's JSON, SARIF, and a page.
_OUR_BEGINNING = re.compile(
    rb'\s*\{\s*"format":\s*\d+,\s*("verdict":\s*"\w+",\s*"steps"|"same":\s*\w+,\s*"rtol"):'
    rb'|\s*\{\s*"\$schema":[^{]*\{\s*"tool":\s*\{\s*"driver":\s*\{\s*"name":\s*"gradtight"'
    rb'|\s*<!doctype html>.*<meta name="generator" content="gradtight ',
    re.DOTALL,
)
_BEGINNING_BYTES = 1024
_STANDARD_STREAMS = (1, 2)


def add_to(parser: argparse.ArgumentParser, *kinds: str) -> None:
    for kind in kinds:
        parser.add_argument(f"--{kind}", type=Path, metavar="PATH", help=f"also write the report as {_KINDS[kind]}")


def checked(options: argparse.Namespace, inputs: Iterable[Path], what: str) -> dict[str, Path]:
    """The path for each kind that was asked for. `what` describes the `inputs`, which must not be written over."""
    paths: dict[str, Path] = {kind: path for kind in _KINDS if (path := getattr(options, kind, None))}
    taken = {_identity(path): what for path in inputs}
    if baseline := getattr(options, "baseline", None):
        # Writing over it would lose it to a crash, and make each new fault a known one.
        taken[_identity(baseline)] = "the baseline"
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


def write_all(texts: dict[Path, str]) -> None:
    """One report that cannot be written does not cost the others."""
    refusals = []
    for path, text in texts.items():
        try:
            # A file name that is not UTF-8 holds surrogates.
            _write(path, text.encode(errors="backslashreplace"))
        except OSError as error:
            refusals.append(_refusal(path, error))
        except GradtightError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _write(path: Path, data: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    _check_is_ours(path)  # the program may have written a file of this name since
    with replacing(path) as partial:
        partial.write_bytes(data)


def _check(path: Path, use: str | None) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise GradtightError(f"cannot write {path}: give a file in a folder that exists")
    # As in `--html train.py config.yaml`, where the path was forgotten.
    if use or path.suffix == ".py":
        raise GradtightError(f"{path} is {use or 'a Python script'}: choose another name for the report")
    if path.exists() and not os.access(path, os.W_OK):
        raise GradtightError(f"cannot write {path}: it is read-only")
    if not is_stream(path):
        _check_is_ours(path)
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()


def _check_is_ours(path: Path) -> None:
    """An empty file, as `mktemp` makes, has nothing to lose."""
    try:
        with path.open("rb") as file:
            beginning = file.read(_BEGINNING_BYTES)
    except FileNotFoundError:
        return
    if beginning and not _OUR_BEGINNING.match(beginning):
        raise GradtightError(f"{path} exists and is not a report of gradtight's: remove it, or choose another name")
    if beginning.lstrip(b"{ \t\r\n").startswith(b'"$schema"') and _has_other_runs(path):
        raise GradtightError(f"{path} also holds another tool's results: remove it, or choose another name")


def _has_other_runs(sarif: Path) -> bool:
    """CI may merge several tools' SARIF into one file, which then still begins as ours."""
    try:
        return any(run["tool"]["driver"]["name"] != "gradtight" for run in json.loads(sarif.read_bytes())["runs"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return True


def is_stream(path: Path) -> bool:
    """A pipe or a device is added to. So is /dev/stdout, also where the shell has sent it to a file."""
    if not path.exists():
        return False
    is_standard = any(os.path.samestat(path.stat(), os.fstat(number)) for number in _STANDARD_STREAMS)
    return not path.is_file() or (path.is_symlink() and is_standard)


def _identity(path: Path) -> object:
    """Equal for two names of one file. An input may be any word of a command line, and so no valid path."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _refusal(path: Path, error: OSError) -> GradtightError:
    return GradtightError(f"cannot write {path}: {error.strerror}")
