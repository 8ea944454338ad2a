"""Writes the table in rules.md from the list of rules and their pages: `python docs/update_rules.py`."""

import re
from pathlib import Path

from gradtight.audit.rules import NAMES, folder_of
from gradtight.report.rule_pages import summary

PAGE = Path(__file__).with_name("rules.md")
FOLDER = "../src/gradtight/audit/rules"


def updated(text: str) -> str:
    rows = [f"| [`{rule}`]({FOLDER}/{folder_of(rule)}/README.md) | {summary(rule)} |\n" for rule in NAMES]
    return re.sub(r"(^\| \[`.*\n)+", lambda _: "".join(rows), text, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
