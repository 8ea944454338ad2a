import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, at, two_players


def run(order, norm=5.0):
    mine, other, opt, opt_other = two_players()
    story = Story()
    covered = {"clip": mine, "nothing": frozenset(), "other": other, "both": mine | other}
    for _ in range(6):
        story.update(1, opt_other)
        story.clear(9, opt)
        for word in order.split():
            if word in covered:
                story.tell(e.Clip(covered[word], at(20), 1.0, norm=norm))
            elif word == "measure":
                story.tell(e.Clip(mine, at(20), float("inf")))
            elif word == "step":
                story.step(12, opt)
            else:
                story.backward(10 if word == "backward" else 11, mine)
    return story.faults()


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("clip backward step", "is never clipped"),
        ("backward step clip", "after its step"),
        ("backward nothing step", "is never clipped"),
        ("backward clip more step", "before it is complete"),
        ("backward clip backward clip step", "still being accumulated"),
        ("backward both step", "includes disc.*"),
    ],
)
def test_clips_that_cannot_work(order, words):
    (fault,) = run(order)
    assert (fault.rule, fault.opt.name, fault.locations[0].site) == ("clip", "opt_g", at(20))
    assert fault.severity != "note"
    assert words in fault.message


def test_a_clip_of_the_wrong_network():
    assert [fault.rule for fault in run("backward other step")] == ["clip"]


@pytest.mark.parametrize("order", ["backward more clip step", "backward step measure"])
def test_clips_that_are_right(order):
    assert run(order) == []


def test_a_norm_over_too_much_that_never_bites_is_a_note():
    assert [fault.severity for fault in run("backward both step", norm=0.5)] == ["note"]
