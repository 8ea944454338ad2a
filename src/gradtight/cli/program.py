"""The arguments that name a program to watch, which `audit` and `record` share."""

import argparse
import shutil
import sys
from pathlib import Path

from gradtight.errors import GradtightError

FORMS = "SCRIPT [ARGS], -m MODULE [ARGS] or -- COMMAND [ARGS]"


def add_to(parser: argparse.ArgumentParser) -> None:
    # Otherwise the program's own `--s` is refused as an ambiguous abbreviation of ours.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]"
    parser.add_argument("--steps", type=step_count, metavar="N", help="end the program after N optimizer steps")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a Python script and its arguments, or -- and any command, such as torchrun",
    )


def command_of(options: argparse.Namespace) -> list[str]:
    words: list[str] = options.program
    if options.module:
        return [sys.executable, "-m", *options.module, *words]
    if options.module is not None or words in ([], ["--"]):
        raise GradtightError(f"nothing to run: after the options, give {FORMS}")
    words = words[1:] if words[0] == "--" else words
    if not words[0].endswith(".py") and shutil.which(words[0]):
        return words
    if not Path(words[0]).exists():
        raise GradtightError(f"there is no script or command {words[0]}: after the options, give {FORMS}")
    return [sys.executable, *words]


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
