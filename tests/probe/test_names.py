import sys

import torch
from torch import nn

from gradtight.probe.names import Names


class Agent:
    def __init__(self):
        self.heads = {"value": nn.Linear(2, 1)}
        self.body = nn.Sequential(nn.Linear(2, 2))
        self.body.spare = [nn.Linear(2, 2)]
        self.optimizers = [torch.optim.SGD(self.body.parameters())]

    @property
    def expensive(self):
        raise AssertionError("the search ran the program's code")


def test_the_caller_s_name_wins_over_a_helper_s():
    def helper(opt, net):
        return Names()

    disc = nn.Sequential(nn.Linear(2, 2))
    opt_d = torch.optim.SGD(disc.parameters())
    names = helper(opt_d, disc)
    assert (names.of(opt_d), names.of(disc[0].weight)) == ("opt_d", "disc.0.weight")


def test_things_inside_objects_and_containers():
    agent = Agent()
    names = Names()
    assert names.of(agent.optimizers[0]) == "agent.optimizers[0]"
    assert names.of(agent.heads["value"].bias) == "agent.heads['value'].bias"
    assert names.unregistered == {id(p) for p in agent.body.spare[0].parameters()}


def test_a_loss_keeps_its_name_when_it_is_divided():
    loss_g = torch.ones(2, requires_grad=True).prod()
    assert Names().of_loss(loss_g / 4) == "loss_g"


def test_the_program_s_own_locals_are_left_alone():
    rate = 0.1
    settings = locals()
    Names()
    assert settings["rate"] == rate


def test_a_debugger_loses_no_variable():
    def trace(frame, event, argument):
        return trace

    def program():
        kept = 1
        Names()
        return kept

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        assert program() == 1
    finally:
        sys.settrace(earlier)
