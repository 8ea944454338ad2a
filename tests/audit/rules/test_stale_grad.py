from gradtight.audit import events as e
from tests.audit.story import Story, network, optimizer, two_players


def piling(between):
    net = network("net")
    opt = optimizer("opt", net)
    story = Story()
    for step in range(6):
        story.backward(10, net)
        story.step(11, opt)
        for event in between(step, net):
            story.tell(event)
    return story


def test_gradient_that_is_never_cleared():
    (fault,) = piling(lambda step, net: []).faults()
    assert (fault.rule, fault.severity, fault.count) == ("stale-grad", "error", 5)


def test_one_missed_clearing_is_a_note():
    story = piling(lambda step, net: [] if step == 2 else [e.Clear(net)])
    assert story.verdicts() == [("stale-grad", "note", 11)]


def test_gradient_may_be_decayed_in_place_of_clearing():
    assert piling(lambda step, net: [e.Rescale(net, 0.9)]).verdicts() == []


def test_the_leak_that_follows_from_never_clearing_is_folded_in():
    gen, disc, opt_g, opt_d = two_players()
    story = Story()
    for _ in range(6):
        story.backward(10, disc)
        story.step(11, opt_d)
        story.update(20, opt_g, gen | disc, order={(opt_g, opt_d)})
    assert story.verdicts() == [("stale-grad", "error", 11)]
