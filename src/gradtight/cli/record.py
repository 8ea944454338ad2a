"""`gradtight record`: run a program and write its trace."""

import argparse
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gradtight.cli import program
from gradtight.diff.compare.wording import count
from gradtight.diff.format import frames, trace
from gradtight.launch.command import Outcome, launch

INCOMPLETE = 3


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "record",
        help="run a training program and write a trace for diff",
        description="Run a training program, unchanged, and write fingerprints of each optimizer step.",
        epilog="exit status: 0 recorded; 2 wrong usage; 3 the program failed, or no step was recorded.",
    )
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="TRACE", help="the file to write")
    parser.add_argument(
        "--zoom",
        type=_step_number,
        action="append",
        default=[],
        metavar="STEP",
        help="record this step module by module and term by term, as the first iteration always is",
    )
    program.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    command = program.command_of(options)
    frames.check_replaceable(options.out)
    # An older trace stays until the new one is whole.
    replaces = options.out.exists() and options.out.stat().st_size > 0
    path = Path(f"{options.out.resolve()}.partial") if replaces else options.out
    problems = record(command, path, options.steps, options.zoom)
    recorded = trace.open_trace(path)
    if replaces and not problems:
        path.replace(options.out.resolve())
        path = options.out
    elif replaces:
        problems.append(f"{options.out} is still the older trace")
    ranks = max(map(len, recorded.jobs), default=1)
    summary = count(recorded.steps, "step") + (f" of {ranks} ranks" if ranks > 1 else "")
    if replaces and not recorded.steps:
        path.unlink()
        lines = problems
    else:
        lines = [*problems, f"recorded {summary} in {path}"]
    for line in lines:
        print(f"gradtight: {line}", file=sys.stderr)
    return INCOMPLETE if problems else 0


def record(command: list[str], path: Path, steps: int | None, zoom: Collection[int]) -> list[str]:
    """Write the trace of a command, and say what keeps it from being whole."""
    trace.create(path)
    # The program may change its folder. Its processes write here directly, so that a kill loses nothing.
    settings = {"trace": str(path.resolve()), "zoom": list(zoom)}
    with tempfile.TemporaryDirectory(prefix="gradtight-", ignore_cleanup_errors=True) as folder:
        outcome = launch(command, "gradtight.diff.record.recorder:start", Path(folder), steps=steps, settings=settings)
    return _finish(path, outcome, trace.open_trace(path).steps)


def _step_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a step: they count from 0")
    return int(text)


def _finish(path: Path, outcome: Outcome, steps: int) -> list[str]:
    ending = _ending(outcome)
    problems = [*outcome.problems, *outcome.unfinished]
    try:
        trace.close(path, ending=ending, unchecked=outcome.problems)
    except OSError as error:
        problems.append(f"cannot finish {path}: {error}")
    if ending == "interrupted":
        problems.append("the program was interrupted")
    elif outcome.returncode:
        problems.append(f"the program failed with status {outcome.returncode}")
    if not steps:
        problems.append("no optimizer step was seen")
    return problems


def _ending(outcome: Outcome) -> str:
    if outcome.interrupted and not outcome.stopped:
        return "interrupted"
    if outcome.returncode:
        return "failed"
    if outcome.problems or outcome.unfinished:
        return "cut"
    return "stopped" if outcome.stopped else "finished"
