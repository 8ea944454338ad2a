import pytest

from gradtight.audit.rules import NAMES
from gradtight.cli.main import main


@pytest.mark.parametrize("rule", NAMES)
def test_a_page_has_every_part_and_no_fences_or_colour(capsys, rule):
    assert main(["explain", rule]) == 0
    page = capsys.readouterr().out
    parts = [rule, "Given", "Wrong", "Right", "Known limits"]
    assert [line for line in page.splitlines() if line in parts] == parts
    assert "\n    import torch\n" in page
    assert "```" not in page and "\x1b" not in page


def test_without_a_rule_it_lists_them(capsys):
    assert main(["explain"]) == 0
    assert tuple(line.split()[0] for line in capsys.readouterr().out.splitlines()[: len(NAMES)]) == NAMES


@pytest.mark.parametrize(
    ("rule", "hint"), [("STALE_GRAD", "did you mean stale-grad?"), ("../x", "the rules are leak, "), ("", "the rules")]
)
def test_an_unknown_rule_gets_one_sentence(capsys, rule, hint):
    assert main(["explain", rule]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"gradtight: there is no rule {rule!r}; {hint}")
