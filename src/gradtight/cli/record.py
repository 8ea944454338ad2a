"""`gradtight record`: run a program and write its trace."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradtight.cli import program
from gradtight.diff import frames, trace
from gradtight.diff.wording import count
from gradtight.probe.launch import Outcome, launch

INCOMPLETE = 3


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "record",
        help="run a training program and write a trace for diff",
        description="Run a training program, unchanged, and write fingerprints of each optimizer step.",
        epilog="exit status: 0 recorded; 2 wrong usage; 3 the program failed, or no step was recorded.",
    )
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="TRACE", help="the file to write")
    program.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    command = program.command_of(options)
    frames.create(options.out)
    # The program may change its folder. Its processes write here directly, so that a kill loses nothing.
    settings = {"trace": str(options.out.resolve())}
    with tempfile.TemporaryDirectory(prefix="gradtight-", ignore_cleanup_errors=True) as folder:
        outcome = launch(command, "gradtight.diff.recorder:start", Path(folder), steps=options.steps, settings=settings)
    recorded = trace.open_trace(options.out)
    ending = _ending(outcome)
    problems = list(outcome.problems)
    try:
        trace.close(options.out, ending=ending, unchecked=outcome.problems)
    except OSError as error:
        problems.append(f"cannot finish {options.out}: {error}")
    if ending == "failed":
        problems.append(f"the program failed with status {outcome.returncode}")
    if not recorded.steps:
        problems.append("no optimizer step was seen (a command that sets PYTHONPATH must keep what is in it)")
    ranks = max(map(len, recorded.jobs), default=1)
    summary = count(recorded.steps, "step") + (f" of {ranks} ranks" if ranks > 1 else "")
    for line in [*problems, f"recorded {summary} in {options.out}"]:
        print(f"gradtight: {line}", file=sys.stderr)
    return INCOMPLETE if problems or ending == "interrupted" else 0


def _ending(outcome: Outcome) -> str:
    if outcome.problems:
        return "cut"
    if outcome.stopped:
        return "stopped"
    if outcome.interrupted:
        return "interrupted"
    return "failed" if outcome.returncode else "finished"
