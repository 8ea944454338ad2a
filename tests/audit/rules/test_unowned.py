import pytest

from gradtight.audit import events as e
from tests.audit.story import Story, at, network, optimizer


def beside(spare=False, moves=False, graph=None, **facts):
    body, left_out = network("body"), network("left_out", made=at(3), **facts)
    opt = optimizer("opt", body, network("old") if spare else ())
    story = Story()
    for _ in range(6):
        story.update(10, opt, body | left_out, **({graph: left_out} if graph else {}))
        if moves:
            story.tell(e.Move(left_out))
    return [(rule, severity) for rule, severity, _ in story.verdicts()]


@pytest.mark.parametrize(
    ("case", "severity"),
    [
        ({"unregistered": True}, "error"),
        ({"spare": True}, "error"),
        ({"origin": "forward"}, "error"),
        ({"origin": "fresh"}, "warning"),
        ({"origin": "given", "thawed": True}, "warning"),
        ({"origin": "given", "graph": "solo"}, "warning"),
        ({"origin": "fresh", "graph": "measuring"}, "note"),
        ({"origin": "unknown"}, "note"),
    ],
)
def test_signs_that_it_was_meant_to_train(case, severity):
    assert beside(**case) == [("unowned", severity)]


@pytest.mark.parametrize("case", [{"origin": "given"}, {"evaluating": True}, {"origin": "fresh", "moves": True}])
def test_signs_that_it_was_not(case):
    assert beside(**case) == []
