from dataclasses import replace
from itertools import pairwise

import pytest

from gradtight.audit.record import EventSeen, Finding
from gradtight.diff.compare.comparison import GapTable
from gradtight.report.html import chart, flow, gaps, timeline
from gradtight.report.html.routes import routes_of
from tests.report.records import leaking_gan, made_up


def drawn(report):
    return {
        (route.source.seen.name, network.title, route.fate, route.tone)
        for network in routes_of(report).networks
        for route in network.routes
    }


def test_only_the_leaking_path_is_red():
    assert drawn(leaking_gan()) == {
        ("loss_d", "disc.*", "used", "hue-0"),
        ("loss_g", "disc.*", "used", "error"),
        ("loss_g", "gen.*", "used", "hue-1"),
    }
    assert [network.upstream for network in routes_of(leaking_gan()).networks] == [["gen.*"], []]


@pytest.mark.parametrize(
    ("rule", "route"),
    [("unreached", ("loss_d", "gen.*", "cut", "warning")), ("unowned", ("loss_d", "head.*", "unused", "warning"))],
)
def test_a_path_that_should_exist_is_drawn(rule, route):
    finding = Finding(rule, "warning", "", "", [], 1, "opt_g", ["head.weight", "head.bias"], "loss-1")
    report = leaking_gan()
    assert drawn(replace(report, findings=[*report.findings, finding])) - drawn(report) == {route}


def test_what_is_at_fault_is_drawn_however_much_is_left_out():
    report = made_up(0, optimizers=64, losses=64)
    report.losses[-1].feeds = {"opt_63": 1}
    report.findings = [Finding("leak", "error", "", "", [], optimizer="opt_63", loss="loss-63")]
    assert ("loss-63", "net_of_opt_63.*", "used", "error") in drawn(report)


@pytest.mark.parametrize("seed", range(20))
def test_no_two_boxes_meet(seed):
    picture = flow.lay_out(routes_of(made_up(seed, optimizers=1 + seed % 8, losses=1 + seed % 12)))
    rows = picture.rows
    for boxes in ([o.box for o in picture.origins], [r.box for r in rows], [r.optimizer for r in rows]):
        assert all(upper.bottom < lower.y for upper, lower in pairwise(boxes))
        assert 0 < boxes[0].y < boxes[-1].bottom <= picture.height


def test_the_leaked_gradient_lasts_into_the_next_iteration():
    report = leaking_gan()
    moments = timeline.lay_out(report, routes_of(report).networks).moments
    steps = [(moment.tone, cell) for moment in moments for cell in moment.cells if moment.event.kind == "step"]
    used = [(tone, {route.source.seen.name for route in cell.before.values()}) for tone, cell in steps if cell.involved]
    assert used == [("error", {"loss_d", "loss_g"}), (None, {"loss_g"})]


def test_what_repeats_is_shown_once():
    kinds = ["forward"] * 3 + ["clear", "backward", "step"] * 5 + ["scheduler"]
    report = replace(leaking_gan(), iteration=[EventSeen(kind, None, ["opt_d"], None) for kind in kinds])
    moments = timeline.lay_out(report, routes_of(report).networks).moments
    assert [(moment.event.kind, moment.times, moment.repeat) for moment in moments] == [
        ("forward", 3, None),
        ("clear", 1, None),
        ("backward", 1, None),
        ("step", 1, (3, 5)),
        ("scheduler", 1, None),
    ]


@pytest.mark.parametrize(
    "values", [[1.0, 2.0], [0.0], [0.3], [1e-8, 1.0, 1e4], [0.0, 1e-9, 0.1], [1e-7, 3e-7], [5e-324], [1e308]]
)
def test_a_value_lies_between_the_ticks_that_enclose_it(values):
    found = chart.lay_out(list(enumerate(values)))
    for value, (_, height) in zip(values, found.lines[0], strict=True):
        assert 0 <= height <= 1
        for share, label in found.y_ticks:
            assert share <= height + 1e-9 if float(label) <= value else share >= height - 1e-9


def test_a_value_that_is_not_finite_breaks_the_line():
    found = chart.lay_out([(0, 1.0), (1, None), (2, 1.0), (4, 1.0)])
    assert (found.breaks, [[x for x, _ in line] for line in found.lines]) == ([0.25], [[0], [0.5, 1]])


def test_each_gap_has_the_shade_that_the_legend_gives_it():
    grid = [[0.0, None], [None, 1e-9], [0.02, 2.0]]
    found = gaps.lay_out(GapTable([0, 4, 8], ["a", "b"], grid, grid), grid, first_step=7)
    assert {gaps.LEGEND[shade]: runs for shade, runs in found.cells.items()} == {
        "equal": [(0, 0, 2)],
        "1%": [(2, 0, 1)],
        "< 1e-6": [(1, 1, 1)],
        "200%, NaN": [(2, 1, 1)],
    }
    assert found.parting == 1
