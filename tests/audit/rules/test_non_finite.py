import pytest

from gradtight.audit.rules.non_finite import NanOrigin, SuspectStep
from tests.audit.story import Story, at, two_players


def test_only_the_first_optimizer_to_meet_it_is_blamed():
    gen, disc, opt_g, opt_d = two_players()
    story = Story()
    for step in range(6):
        for line, opt, params, start in ((10, opt_d, disc, 4), (20, opt_g, gen, 3)):
            story.clear(line, opt)
            story.backward(line + 1, params)
            bad = params if step >= start else frozenset()
            story.tell(SuspectStep(NanOrigin("sqrt", at(5), in_backward=True)))
            story.step(line + 2, opt, non_finite=bad)
    (fault,) = story.faults()
    assert (fault.rule, fault.opt, fault.locations[0].site) == ("non-finite", opt_g, at(5))
    assert "first at its step 4" in fault.message


@pytest.mark.parametrize(("skips", "rules"), [(8, []), (30, ["non-finite"])])
def test_a_scaler_may_skip_a_few_steps_but_not_all(skips, rules):
    gen, _, opt, _ = two_players()
    story = Story()
    for _ in range(skips):
        story.clear(10, opt)
        story.backward(11, gen)
        story.step(12, opt, skipped=True)
    assert [fault.rule for fault in story.faults()] == rules
