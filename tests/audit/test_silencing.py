import pytest

from gradtight.audit.record import Finding, Location, Report
from gradtight.audit.silencing import Silencing
from gradtight.errors import GradtightError


def left(folder, source="loss.backward()"):
    place = Location(str(folder / "old" / "train.py"), 3, "backward", source=source)
    report = Report(steps=1, findings=[Finding(rule, "error", "", "", [place]) for rule in ("leak", "clip")])
    Silencing.find(folder).apply(report)
    assert report.silenced == 2 - len(report.findings)
    return [finding.rule for finding in report.findings]


@pytest.mark.parametrize(
    ("comment", "rules"),
    [
        ("", ["leak", "clip"]),
        ("# gradtight: ignore[leak]", ["clip"]),
        ("# noqa #gradtight:ignore[clip, leak] on purpose", []),
        ("# gradtight: ignore", []),
        ("# gradtight: ignore[leak", ["leak", "clip"]),
        ("# gradtight: ignored", ["leak", "clip"]),
    ],
)
def test_a_comment_on_one_of_the_lines(tmp_path, comment, rules):
    assert left(tmp_path, f"loss.backward()  {comment}") == rules


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ('[tool.gradtight]\nignore = ["leak"]', ["clip"]),
        ('\ufeff[tool.gradtight.per-file-ignores]\r\n"src/old/*.py" = ["clip"]\r\n"new/*" = ["leak"]', ["leak"]),
        ("[tool.ruff]", ["leak", "clip"]),
    ],
)
def test_settings_in_a_folder_above(tmp_path, settings, rules):
    (tmp_path / "pyproject.toml").write_text(settings, encoding="utf-8")
    assert left(tmp_path / "src") == rules


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('[tool.gradtight]\nignore = ["leek"]', "the rules are leak,"),
        ('[tool.gradtight]\nignore = "leak"', "not a list"),
        ("[tool.gradtight]\nskip = []", "takes `ignore`"),
        ("[tool", "cannot read"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, words):
    (tmp_path / "pyproject.toml").write_text(settings, encoding="utf-8")
    with pytest.raises(GradtightError, match=words):
        Silencing.find(tmp_path)


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 150 + "]" * 150, "a = " + "[" * 9000 + "]" * 9000, "a." * 200_000 + "a = 1", "#" * 2**21],
    ids=["deep", "too deep for Python", "long key", "huge"],
)
def test_settings_past_a_limit_are_refused(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(GradtightError, match="than the limit of"):
        Silencing.find(tmp_path)


FIT, BACKWARD, STEP = (9, "caller"), (3, "backward"), (4, "step")


@pytest.mark.parametrize(
    ("line", "comment", "first", "second", "rules"),
    [
        (9, "ignore", [BACKWARD, FIT], [STEP, FIT], ["leak", "clip"]),
        (9, "ignore", [FIT], [FIT], ["leak", "clip"]),
        (9, "ignore[leak]", [BACKWARD, FIT], [STEP, FIT], ["clip"]),
        (9, "ignore[leak, clip]", [FIT], [FIT], []),
        (3, "ignore", [BACKWARD, STEP], [STEP, BACKWARD], ["clip"]),
        (3, "ignore", [BACKWARD], [BACKWARD], []),
    ],
)
def test_a_comment_spares_a_finding_that_merely_shows_its_line(tmp_path, line, comment, first, second, rules):
    def finding(rule, lines):
        places = [Location("a.py", n, role, source=f"# gradtight: {comment}" * (n == line)) for n, role in lines]
        return Finding(rule, "error", "", "", places)

    report = Report(steps=1, findings=[finding("leak", first), finding("clip", second)])
    Silencing.find(tmp_path).apply(report)
    assert [finding.rule for finding in report.findings] == rules
