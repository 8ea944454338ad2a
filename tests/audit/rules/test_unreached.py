import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, at, network, optimizer


def partly(runs=True, cut=None, reached_at=(), moves=False, **facts):
    rest, part = network("rest"), network("part", **facts)
    opt = optimizer("opt", rest, part)
    story = Story()
    for step in range(12):
        if runs:
            story.forward(5, part)
        if moves:
            story.tell(e.Move(part))
        cuts = {e.StopGradient(cut, at(6)): part} if cut else {}
        story.update(10, opt, rest | part if step in reached_at else rest, stops=cuts)
    return story.verdicts()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"cut": "detach"}, [("unreached", "error", 6)]),
        ({}, [("unreached", "warning", 5)]),
        ({"runs": False}, [("unreached", "note", 1)]),
        ({"cut": "no_grad", "origin": "given"}, [("unreached", "note", 6)]),
        ({"cut": "no_grad", "moves": True}, []),
        ({"reached_at": (0, 6)}, []),
    ],
    ids=["cut off", "result dropped", "never run", "pretrained and held still", "averaged", "reached now and then"],
)
def test_part_of_an_optimizer_gets_no_gradient(case, expected):
    assert partly(**case) == expected


def test_an_optimizer_of_the_wrong_network():
    opt = optimizer("opt", network("copy"))
    story = Story()
    for _ in range(6):
        story.update(10, opt, network("model"))
    assert story.verdicts() == [("unreached", "error", 1)]


def test_frozen_parameters_need_no_gradient():
    rest, frozen = network("rest"), network("frozen")
    opt = optimizer("opt", rest, frozen)
    story = Story()
    for _ in range(6):
        story.clear(10, opt)
        story.backward(11, rest)
        story.step(12, opt, trainable=rest)
    assert story.verdicts() == []


def test_a_derivative_of_zero():
    encoder, decoder = network("encoder"), network("decoder")
    opt = optimizer("opt", encoder, decoder)
    story = Story()
    for _ in range(6):
        story.update(10, opt, flat={e.StopGradient("round", at(6)): encoder})
    assert story.verdicts() == [("unreached", "error", 6)]
