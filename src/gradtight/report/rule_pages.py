"""Each rule's page. The README.md in a rule's folder is the one source for `explain`, SARIF and the docs."""

from difflib import get_close_matches
from importlib.resources import files

from gradtight.audit.rules import NAMES, folder_of
from gradtight.errors import GradtightError
from gradtight.report.style import paint


def check_name(rule: object) -> None:
    if rule not in NAMES:
        near = get_close_matches(str(rule).lower(), NAMES, n=1)
        hint = f"did you mean {near[0]}?" if near else f"the rules are {', '.join(NAMES)}"
        raise GradtightError(f"there is no rule {rule!r}; {hint}")


def markdown(rule: str) -> str:
    check_name(rule)
    return files("gradtight.audit.rules").joinpath(folder_of(rule), "README.md").read_text(encoding="utf-8")


def summary(rule: str) -> str:
    """The sentence under the page's title."""
    return markdown(rule).splitlines()[2]


def text(rule: str, colour: bool = False) -> str:
    lines = []
    in_code = False
    for line in markdown(rule).splitlines():
        if line.startswith("```"):
            in_code = not in_code
        elif in_code:
            lines.append(f"    {line}".rstrip())
        else:
            lines.append(paint(line.lstrip("# "), "bold", colour) if line.startswith("#") else line)
    return "\n".join(lines)


def index(colour: bool = False) -> str:
    width = max(map(len, NAMES))
    return "\n".join(f"{paint(rule.ljust(width), 'bold', colour)}  {summary(rule)}" for rule in NAMES)
