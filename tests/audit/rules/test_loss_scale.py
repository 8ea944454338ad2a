import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, at, network, optimizer

EVENTS = {
    "unscale": lambda net: e.Unscale(net, 1024.0, at(11)),
    "clip": lambda net: e.Clip(net, at(12), 1.0),
    "scaled clip": lambda net: e.Clip(net, at(12), 0.1 * 1024),
    "ask": lambda net: e.ScaleRead(),
    "divide": lambda net: e.Rescale(net, 1 / 1024),
}


def run(scale, names, **step):
    net = network("net")
    opt = optimizer("opt", net)
    story = Story()
    for _ in range(4):
        story.clear(9, opt)
        story.backward(10, net, scale)
        for name in names:
            story.tell(EVENTS[name](net))
        story.step(13, opt, **step)
    return story.faults()


@pytest.mark.parametrize(
    ("scale", "names", "words"),
    [
        (1024.0, [], "steps on gradient that is 1,024 times too large"),
        (1.0, ["unscale"], "1,024 times too small"),
        (1024.0, ["unscale", "unscale"], "1,024 times too small"),
        (1024.0, ["divide", "unscale"], "1,024 times too small"),
        (512.0, ["unscale"], "2 times too small"),
        (1024.0, ["clip", "unscale"], "clipped while it is 1,024 times too large"),
    ],
)
def test_the_net_scale_is_reported(scale, names, words):
    (fault,) = run(scale, names)
    assert fault.rule == "loss-scale"
    assert words in fault.message


@pytest.mark.parametrize("names", [["unscale", "clip"], ["divide"], ["ask", "scaled clip", "unscale"]])
def test_ways_to_come_out_at_one(names):
    assert run(1024.0, names) == []


def test_a_fused_step_unscales_for_itself():
    assert run(1024.0, [], grad_scale=1024.0) == []
