"""The entry point: parse the command line and hand over to one command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from gradtight.errors import GradtightError

# Each is a module here with `add_to(commands)`, whose parser sets `run(options) -> int` as a default.
COMMANDS = ("audit", "explain", "compare", "record", "diff", "train", "vocode", "export")
WRONG_USAGE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One sentence, without the page of usage."""
        self.exit(WRONG_USAGE, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="gradtight", description="Find and prevent silent gradient faults in PyTorch training.")
    parser.add_argument("--version", action="version", version=f"gradtight {version('gradtight')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        import_module(f"gradtight.cli.{name}").add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except GradtightError as error:
        print(f"gradtight: {error}", file=sys.stderr)
        return WRONG_USAGE
