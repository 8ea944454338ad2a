from gradtight.audit import events as e
from tests.audit.story import Story, at, two_players


def run(kind, affects_generator=True, failed=False):
    gen, disc, opt_g, opt_d = two_players()
    stale = e.StaleWeights(kind, at(5), at(12), opt_d, disc, gen if affects_generator else disc)
    story = Story()
    for _ in range(4):
        story.update(10, opt_d)
        story.update(20, opt_g, gen | disc, stale=[stale], failed=failed)
    return story


def test_a_step_between_a_forward_and_its_backward():
    (fault,) = run("graph").faults()
    assert (fault.rule, [location.site for location in fault.locations]) == ("stale-graph", [at(12), at(21), at(5)])
    assert "torch does not notice" in fault.message


def test_wrong_gradient_that_is_thrown_away_matters_only_if_torch_raises():
    assert run("graph", affects_generator=False).verdicts() == []
    assert run("graph", affects_generator=False, failed=True).verdicts() == [("stale-graph", "error", 12)]


def test_a_cast_that_is_older_than_the_step():
    assert run("cast").verdicts() == [("stale-cast", "error", 5)]
