from tests.audit.story import Story, two_players


def test_the_share_of_the_backward_that_serves_nobody():
    gen, disc, opt_g, opt_d = two_players()
    work = {frozenset({opt_g}): 50.0, frozenset({opt_g, opt_d}): 25.0, frozenset({opt_d}): 25.0}
    story = Story()
    for _ in range(4):
        story.update(10, opt_d)
        story.update(20, opt_g, gen | disc, work=work)
    (fault,) = story.faults()
    assert (fault.rule, fault.severity, set(fault.params)) == ("wasted-grad", "note", disc)
    assert "25%" in fault.message
