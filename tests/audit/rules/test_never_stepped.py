import torch

import gradtight as gt
from gradtight.audit import events as e
from tests.audit.story import Story, network, optimizer, two_players


def gan(steps_until, moves=False):
    gen, disc, opt_g, opt_d = two_players()
    story = Story()
    for step in range(20):
        story.clear(10, opt_d)
        story.backward(11, disc)
        if step < steps_until:
            story.step(12, opt_d)
        if moves:
            story.tell(e.Move(disc))
        story.update(20, opt_g, gen)
    return story


def test_an_optimizer_with_a_loss_of_its_own_never_steps():
    assert gan(steps_until=0).verdicts() == [("never-stepped", "error", 11)]


def test_it_stops_stepping_while_its_loss_goes_on():
    assert gan(steps_until=5).verdicts() == [("never-stepped", "warning", 11)]


def test_its_weights_are_moved_in_some_other_way():
    assert gan(steps_until=0, moves=True).verdicts() == []


def test_another_optimizer_trains_the_same_parameters():
    net = network("net")
    now, _later = optimizer("adam", net), optimizer("lbfgs", net)
    story = Story()
    for _ in range(6):
        story.update(10, now)
    assert story.verdicts() == []


def test_a_run_that_is_cut_short_in_its_first_window_is_a_note():
    net = network("net")
    optimizer("opt", net)
    story = Story()
    for _ in range(6):
        story.backward(10, net)
    assert story.verdicts(complete=False) == [("never-stepped", "note", 10)]
    assert story.verdicts(complete=True) == [("never-stepped", "error", 10)]


def test_an_idle_optimizer_from_before_the_audit_is_none_of_its_business():
    earlier = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    with gt.audit() as report:
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters())
        for x in torch.randn(8, 4, 2):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    assert earlier.param_groups and (report.findings, len(report.optimizers)) == ([], 1), report
