import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, network, optimizer, two_players


def gan(clears_first):
    gen, disc, opt_g, opt_d = two_players()
    story = Story()
    for _ in range(6):
        if clears_first:
            story.clear(10, opt_d)
        story.backward(11, disc)
        story.step(12, opt_d)
        story.clear(13, opt_d)
        story.update(20, opt_g, gen | disc, order={(opt_g, opt_d)})
    return story


def test_a_loss_that_only_passes_through_is_left_in_the_discriminator():
    (fault,) = gan(clears_first=False).faults()
    assert (fault.rule, fault.opt.name, fault.count) == ("leak", "opt_d", 5)
    assert [location.site.line.number for location in fault.locations[:2]] == [21, 12]
    assert "opt_d.zero_grad() before line 11" in fault.fix


def test_dirt_that_is_cleared_in_time_is_no_leak():
    assert gan(clears_first=True).verdicts() == []


@pytest.mark.parametrize(("passes_through", "expected"), [(True, [("leak", "error", 21)]), (False, [])])
def test_upstream_it_is_a_leak_only_if_the_own_loss_passes_through_the_other_network(passes_through, expected):
    trunk, head, opt_trunk, opt_head = two_players()
    story = Story()
    for _ in range(6):
        story.clear(10, opt_trunk)
        story.backward(11, trunk | head if passes_through else trunk)
        story.update(20, opt_head, trunk | head, order={(opt_trunk, opt_head)})
        story.step(30, opt_trunk)
    assert story.verdicts() == expected


def test_two_branches_may_share_a_head():
    left, right, head = network("left"), network("right"), network("head")
    opts = optimizer("a", left), optimizer("b", right), optimizer("h", head)
    story = Story()
    for _ in range(6):
        story.backward(10, left | head, order={(opts[0], opts[2])})
        story.backward(11, right | head, order={(opts[1], opts[2])})
        for opt in opts:
            story.step(12, opt)
            story.clear(13, opt)
    assert story.verdicts() == []


@pytest.mark.parametrize("own", ["regulariser", "another head"])
def test_a_second_backward_downstream_need_not_be_a_rival(own):
    body, head, probe = network("body"), network("head"), network("probe")
    opt_body, opt_heads = optimizer("opt_body", body), optimizer("opt_heads", head, probe)
    story = Story()
    for _ in range(6):
        story.backward(10, body | head, order={(opt_body, opt_heads)})
        story.backward(11, probe | head if own == "regulariser" else probe, on_data=own != "regulariser")
        for opt in (opt_body, opt_heads):
            story.step(12, opt)
            story.clear(13, opt)
    assert story.verdicts() == []


@pytest.mark.parametrize(
    ("kind", "expected"), [("gan", [("leak", "warning", 1)]), ("head", [("leak", "note", 1)]), ("infogan", [])]
)
def test_an_optimizer_that_holds_both_players(kind, expected):
    gen, disc = network("gen"), network("disc")
    opt_g, opt_d = optimizer("opt_g", gen, disc), optimizer("opt_d", disc)
    third = optimizer("third", gen if kind == "infogan" else network("other"))
    story = Story()
    for _ in range(6):
        story.update(10, opt_d, first_layers=frozenset() if kind == "head" else disc)
        story.update(20, opt_g, order={(opt_g, opt_d)})
        story.update(30, third)
    assert story.verdicts() == expected


@pytest.mark.parametrize(("rounds", "severity"), [(3, "error"), (1, "note")])
def test_an_attack_s_gradient_left_in_the_weights(rounds, severity):
    net = network("net")
    opt = optimizer("opt", net)
    story = Story()
    for _ in range(6):
        for _ in range(rounds):
            story.backward(10, net)
            story.tell(e.Read(frozenset(), of_input=True))
        story.backward(11, net)
        story.step(12, opt)
        story.tell(e.Clear(net))
        story.step(13, optimizer("other"))
    assert story.verdicts() == [("leak", severity, 10)]
