"""`gradtight audit`: run a program, and report the faults in its handling of gradients."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradtight.cli import program
from gradtight.report import outputs
from gradtight.report.style import wants_colour

EXIT_CODES = {"clean": 0, "faulty": 1, "none": 3}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "audit",
        help="find silent gradient faults in any training script",
        description="Run a training program unchanged, and report which loss fed which optimizer wrongly.",
        epilog="exit status: 0 clean; 1 errors or warnings; 2 wrong usage; 3 no verdict",
    )
    outputs.add_to(parser, "json", "html", "sarif")
    parser.add_argument(
        "--baseline", type=Path, metavar="REPORT", help="an earlier --json report, whose findings fail nothing"
    )
    parser.add_argument("--fail-fast", action="store_true", help="end the program at the first new error")
    parser.add_argument("--eager", action="store_true", help="turn torch.compile off, to see inside compiled regions")
    program.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from gradtight.audit.baseline import Baseline
    from gradtight.audit.interim import Accepted
    from gradtight.audit.merge import merge
    from gradtight.audit.record import Report
    from gradtight.audit.silencing import Silencing
    from gradtight.cli.audit_progress import Progress
    from gradtight.launch.command import launch
    from gradtight.report import json_file, sarif, terminal
    from gradtight.report.html import pages

    command = program.command_of(options)
    accepted = Accepted(Silencing.find(Path.cwd()), Baseline.read(options.baseline) if options.baseline else Baseline())
    paths = outputs.checked(options, map(Path, command), "named in the program's command")
    progress = Progress(accepted, paths.get("json"))
    watcher = "gradtight.audit.watcher:start"
    settings = {"eager": options.eager, "fail_fast": accepted.to_dict() if options.fail_fast else None}
    with tempfile.TemporaryDirectory(prefix="gradtight-") as folder:
        report = merge(
            launch(command, watcher, Path(folder), steps=options.steps, settings=settings, meanwhile=progress.look)
        )
    accepted.apply(report)
    # Standard output is the program's own.
    outputs.show(f"{progress.heading()}\n{terminal.render(report, wants_colour(sys.stderr)).rstrip()}", sys.stderr)
    writers: dict[str, Callable[[Report], str]] = {"json": json_file.render, "sarif": sarif.render, "html": pages.audit}
    outputs.write_all({path: writers[kind](report) for kind, path in paths.items()})
    return EXIT_CODES[report.verdict]
