import re

from gradtight.diff.compare.comparison import Comparison, Difference, GapTable, RunLocation
from gradtight.report.diff_text import diff_text


def test_colour_is_all_that_a_terminal_adds_and_a_trace_cannot_steer_it():
    places = [RunLocation("b", "train.py", 7, "opt.step()  # \x1b[2J", role) for role in ("unscale", "step")]
    first = Difference(3, "gradient", "opt\x1b[2J", "it is None in b; look here", rank=1, locations=places)
    comparison = Comparison(0, {}, first, [(3, 0.25), (9, 2.0)], GapTable([], [], [], []), ["the rest"])
    text = diff_text(comparison, "one", "two")
    assert text.splitlines()[3:] == [
        "different[gradient]: step 3, opt [2J, rank 1",
        "  it is None in b",
        "  look here",
        "  b  train.py:7  opt.step()  #  [2J",
        "  gap of the weights: 25% after step 3, not finite after step 9",
        "unchecked: the rest",
    ]
    coloured = diff_text(comparison, "one", "two", colour=True)
    assert coloured != text == re.sub(r"\x1b\[[\d;]+m", "", coloured)
