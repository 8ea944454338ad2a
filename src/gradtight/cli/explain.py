"""`gradtight explain`: print a rule's page, or the list of rules."""

import argparse
import sys
from typing import Any

from gradtight.report import outputs
from gradtight.report.style import wants_colour


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "explain",
        help="describe one of the audit's rules",
        description="Print a rule's page: the fault, a wrong and a right loop, and the rule's known limits.",
    )
    parser.add_argument("rule", nargs="?", metavar="RULE", help="such as leak; leave it out to list the rules")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from gradtight.report import rule_pages

    colour = wants_colour(sys.stdout)
    if options.rule is None:
        outputs.show(f"{rule_pages.index(colour)}\n\n`gradtight explain RULE` prints a rule's page.", sys.stdout)
    else:
        outputs.show(rule_pages.text(options.rule, colour), sys.stdout)
    return 0
