"""`gradtight audit`: run a program, and report the faults in its handling of gradients."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradtight.cli import outputs, program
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
    program.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from gradtight.audit.merge import merge
    from gradtight.audit.record import Report
    from gradtight.audit.silencing import Silencing
    from gradtight.launch.command import launch
    from gradtight.report import json_file, sarif, terminal
    from gradtight.report.html import pages

    command = program.command_of(options)
    silencing = Silencing.find(Path.cwd())
    paths = outputs.checked(options, map(Path, command), "named in the program's command")
    with tempfile.TemporaryDirectory(prefix="gradtight-") as folder:
        watcher, settings = "gradtight.audit.watcher:start", {"steps": options.steps}
        report = merge(launch(command, watcher, Path(folder), steps=options.steps, settings=settings))
    silencing.apply(report)
    # Standard output is the program's own.
    outputs.show("\n" + terminal.render(report, wants_colour(sys.stderr)).rstrip(), sys.stderr)
    writers: dict[str, Callable[[Report], str]] = {"json": json_file.render, "sarif": sarif.render, "html": pages.audit}
    outputs.write_all({path: writers[kind](report) for kind, path in paths.items()})
    return EXIT_CODES[report.verdict]
