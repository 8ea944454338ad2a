"""`gradtight audit`: run a program, and report the faults in its handling of gradients."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradtight.cli import program
from gradtight.errors import GradtightError

EXIT_CODES = {"clean": 0, "faulty": 1, "none": 3}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "audit",
        help="find silent gradient faults in any training script",
        description="Run a training program unchanged, and report which loss fed which optimizer wrongly.",
        epilog="exit status: 0 clean; 1 errors or warnings; 2 wrong usage; 3 the program failed or never stepped",
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the report as JSON")
    program.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from gradtight.audit.merge import merge
    from gradtight.audit.silencing import Silencing
    from gradtight.probe.launch import launch
    from gradtight.report import json_file, terminal

    command = program.command_of(options)
    silencing = Silencing.find(Path.cwd())
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise GradtightError(f"cannot write {options.json}: give a file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix="gradtight-") as folder:
        watcher, settings = "gradtight.audit.watcher:start", {"steps": options.steps}
        report = merge(launch(command, watcher, Path(folder), steps=options.steps, settings=settings))
    silencing.apply(report)
    # Standard output is the program's own.
    sys.stderr.write("\n" + terminal.render(report, terminal.wants_colour(sys.stderr)))
    if options.json:
        options.json.write_text(json_file.render(report), encoding="utf-8")
    return EXIT_CODES[report.verdict]
