import io
import re

from gradtight.report import terminal
from gradtight.report.style import wants_colour
from tests.report.records import MARKUP, made_up


def test_colour_is_all_that_a_terminal_adds_and_a_program_cannot_steer_it():
    report = made_up(0, text=f"{MARKUP}.")
    text, coloured = terminal.render(report), terminal.render(report, colour=True)
    assert "\x1b" not in text
    assert coloured != text == re.sub(r"\x1b\[[\d;]+m", "", coloured)


def test_a_pipe_and_no_color_get_no_colour(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")
    assert (wants_colour(Terminal()), wants_colour(io.StringIO())) == (True, False)
    monkeypatch.setenv("NO_COLOR", "1")
    assert not wants_colour(Terminal())
