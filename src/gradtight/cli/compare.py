"""`gradtight compare`: record two programs, zoom in where they part, and report."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gradtight.cli import diff, program, record
from gradtight.diff.compare.compare import check_rtol, compare
from gradtight.diff.compare.rerun import look_again
from gradtight.diff.format import frames, trace
from gradtight.errors import GradtightError
from gradtight.report import outputs

SHELL_WORDS = frozenset({"|", "&&", "||", ";", ">", ">>", "<", "2>&1"})


class _Interrupted(Exception):
    """Ctrl-C is meant for the whole command, and not just for the program that is running."""


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="run two training programs and find the step, module and term at which they differ",
        description="Record two programs and explain their first difference. Each may be run twice.",
        epilog="exit status: 0 same; 1 different; 2 wrong usage; 3 no verdict.",
    )
    parser.add_argument("a", help="the first program: a script, or a command in quotes")
    parser.add_argument("b", help="the second program")
    diff.add_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    check_rtol(options.rtol)
    commands = {"a": _command_of(options.a), "b": _command_of(options.b)}
    paths = outputs.checked(options, map(Path, commands["a"] + commands["b"]), "part of a program")
    _say("each program is run once, and a second time if the step where they part needs a closer look")
    with tempfile.TemporaryDirectory(prefix="gradtight-", ignore_cleanup_errors=True) as folder:

        def recorded(run: str, zoom: Collection[int], steps: int | None) -> Path | None:
            _say(f"running {run}{''.join(f' again, to zoom in on step {step:,}' for step in zoom)}")
            path = Path(folder, f"{run}{len(zoom)}.trace")
            for problem in record.record(commands[run], path, steps, zoom):
                _say(f"in {run}, {problem}")
            found = trace.open_trace(path)
            if found.ending == "interrupted":
                raise _Interrupted
            return path if found.steps else None

        def again(run: str, step: int, steps: int | None) -> Path | None:
            return recorded(run, [step], steps)

        try:
            a = recorded("a", (), options.steps)
            b = a and recorded("b", (), options.steps)
            if not (a and b):
                return diff.EXIT_CODES["none"]
            found = compare(a, b, rtol=options.rtol, steps=options.steps, skip=options.skip)
            is_one = commands["a"] == commands["b"]
            found = look_again({"a": a, "b": b}, found, None if is_one else again, options.steps, options.skip)
        except _Interrupted:
            return diff.EXIT_CODES["none"]
    return diff.report(found, (options.a, options.b), paths)


def _command_of(text: str) -> list[str]:
    is_file = os.path.isfile(text)  # noqa: PTH113 - `Path.is_file` raises on a command that is too long for a name
    if is_file and frames.is_trace(Path(text)):
        raise GradtightError(f"{text} is a trace: `gradtight diff` compares those, and `compare` runs programs")
    try:
        words = [text] if is_file else shlex.split(text)
    except ValueError as error:
        raise GradtightError(f"cannot split {text!r} into words: {error}") from error
    if SHELL_WORDS.intersection(words) or (words and words[0].partition("=")[0].isidentifier() and "=" in words[0]):
        raise GradtightError(f"{text!r} needs a shell: give it as \"sh -c '...'\", or set variables with env")
    if words[:1] == ["-m"] and words[1:]:
        return [sys.executable, *words]
    return program.command_of(argparse.Namespace(program=words, module=None))


def _say(line: str) -> None:
    print(f"gradtight: {line}", file=sys.stderr, flush=True)
