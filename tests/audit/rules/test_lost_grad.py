import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, at, network, optimizer, two_players


def windows(steps_at, after_backward=lambda net: []):
    net = network("net")
    opt = optimizer("opt", net)
    story = Story()
    for batch in range(24):
        story.clear(10, opt)
        story.backward(11, net)
        for event in after_backward(net):
            story.tell(event)
        if steps_at(batch):
            story.step(12, opt)
    return story


def test_clearing_inside_a_window():
    (fault,) = windows(lambda batch: batch % 4 == 3).faults()
    assert (fault.rule, fault.severity, fault.count) == ("lost-grad", "error", 18)


def test_skipping_a_few_bad_batches_is_a_note():
    assert windows(lambda batch: batch not in (3, 11, 20)).verdicts() == [("lost-grad", "note", 10)]


@pytest.mark.parametrize(("handed_on", "rules"), [(True, []), (False, ["lost-grad"])])
def test_a_look_is_a_use_only_if_something_is_written_back(handed_on, rules):
    story = windows(lambda batch: batch % 4 == 3, lambda net: [e.Read(net), *[e.Assign(net)] * handed_on])
    assert [fault.rule for fault in story.faults()] == rules


def test_clearing_between_the_backward_and_the_step_of_one_of_two():
    first, second, opt_first, opt_second = two_players()
    story = Story()
    for _ in range(6):
        story.update(10, opt_first, first | second)
        story.clear(20, opt_second)
        story.step(21, opt_second)
    assert story.verdicts() == [("lost-grad", "error", 20)]


def test_a_saliency_map_wants_no_parameter_s_gradient():
    net = network("net")
    opt = optimizer("opt", net)
    story = Story()
    for _ in range(6):
        story.update(10, opt)
        story.clear(20, opt)
        story.backward(21, net, tapped=True)
    assert story.verdicts() == []


def test_gradient_that_is_not_finite_is_rightly_dropped():
    spoilt = windows(lambda batch: batch % 2, lambda net: [e.Clip(net, at(13), norm=float("nan"))])
    assert spoilt.verdicts() == []
