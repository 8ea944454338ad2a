from gradtight.audit import events as e
from tests.audit.story import Story, at, two_players

CUT = e.StopGradient("detach", at(5))


def with_terms(terms_of):
    gen, disc, opt_g, opt_d = two_players()
    story = Story()
    for step in range(10):
        story.update(10, opt_d)
        story.update(20, opt_g, gen | disc, terms=terms_of(step, gen, disc), sums=frozenset({at(6)}))
    return story.verdicts()


def term(live, dead, **facts):
    return e.Term(at(6), frozenset(live), {CUT: dead}, **facts)


def test_a_constant_made_from_what_the_loss_trains():
    assert with_terms(lambda _, gen, disc: [term((), gen)]) == [("dead-term", "error", 5)]


def test_a_term_that_reaches_only_a_network_which_the_loss_does_not_train():
    assert with_terms(lambda _, gen, disc: [term(disc, gen)]) == [("dead-term", "error", 5)]


def test_a_constant_made_from_another_optimizer_s_network():
    assert with_terms(lambda _, gen, disc: [term((), disc)]) == []


def test_a_constant_made_from_a_live_term_s_target():
    assert with_terms(lambda _, gen, disc: [term(gen, gen), term((), gen)]) == []


def test_a_subtracted_tensor_is_a_baseline_unless_it_is_a_critic_s_verdict():
    assert with_terms(lambda _, gen, disc: [term((), gen, doubtful=True)]) == []
    assert with_terms(lambda _, gen, disc: [term((), gen | disc, doubtful=True)]) == [("dead-term", "error", 5)]


def test_an_old_policy_is_the_current_one_only_in_the_first_round():
    assert with_terms(lambda step, gen, disc: [term((), gen)] if step % 4 == 0 else []) == []
