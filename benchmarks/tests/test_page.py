from benchmarks import page, tables
from benchmarks.results import Figure, Result, Spread
from benchmarks.sections import SECTIONS


def test_the_docs_hold_the_measured_figures_of_every_section():
    text, results = page.PAGE.read_text(encoding="utf-8"), page.kept()
    assert set(results) >= set(SECTIONS)
    assert tables.figures(results.values()) in text
    assert page.filled(text, results) == text


def test_a_target_is_judged_before_rounding_and_a_miss_is_shown():
    near = Figure.at_most("time", Spread.of([1.0, 1.031, 1.1]), 1.03)
    assert near.measured.startswith("1.03 ") and not near.met
    assert "**no**" in tables.figures([Result("work", [near])])
