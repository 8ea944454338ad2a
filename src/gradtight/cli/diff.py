"""`gradtight diff`: say where two traces part."""

import argparse
import sys
from pathlib import Path
from typing import Any

from gradtight.cli.program import step_count
from gradtight.diff.compare import compare
from gradtight.errors import GradtightError
from gradtight.report.diff_json import diff_json
from gradtight.report.diff_text import diff_text
from gradtight.report.style import wants_colour


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "diff",
        help="find the first step and tensor at which two traces differ",
        description="Compare two traces that `gradtight record` wrote, and explain their first difference.",
        epilog="exit status: 0 same; 1 different; 2 an unreadable trace, or wrong usage.",
    )
    parser.add_argument("a", type=Path, help="the trace of the first run")
    parser.add_argument("b", type=Path, help="the trace of the second run")
    parser.add_argument(
        "--rtol",
        type=float,
        default=0.0,
        metavar="R",
        help="allow tensors to differ by this share of their norm (default: equal bit for bit)",
    )
    parser.add_argument("--steps", type=step_count, metavar="N", help="compare the first N steps only")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the result as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    comparison = compare(options.a, options.b, rtol=options.rtol, steps=options.steps)
    print(diff_text(comparison, str(options.a), str(options.b), wants_colour(sys.stdout)))
    if options.json:
        _write(options.json, diff_json(comparison), traces=(options.a, options.b))
    return 0 if comparison.same else 1


def _write(path: Path, text: str, traces: tuple[Path, Path]) -> None:
    try:
        if path.exists() and any(path.samefile(trace) for trace in traces):
            raise GradtightError(f"{path} is one of the traces: choose another name for the report")
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise GradtightError(f"cannot write {path}: {error.strerror}") from error
