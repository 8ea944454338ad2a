import pytest

from gradtight.audit.record import Location
from gradtight.audit.rules.rank_drift.compare import Replica, compare

SAME, APART, FROM_THE_START, AVERAGED = [0, 0, 0, 0], [0, 1, 2, 3], [1, 1, 1, 1], [0, 1, 0, 1]


def replica(rank, gradients, weights, wrapped):
    """Rank 1's values lie above rank 0's by these amounts."""
    return Replica(
        rank,
        "opt",
        ["net.weight"],
        Location("train.py", 12, "step"),
        Location("train.py", 11, "backward"),
        [None],
        [[0, 1] if wrapped else None],
        [None],
        [None],
        [False],
        {str(step): [5.0 + rank * gap] for step, gap in enumerate(gradients)},
        {str(step): [7.0 + rank * gap] for step, gap in enumerate(weights)},
    )


@pytest.mark.parametrize(
    ("gradients", "weights", "wrapped", "expected"),
    [
        (SAME, SAME, True, []),
        (FROM_THE_START, SAME, False, []),
        (FROM_THE_START, APART, True, [("error", "not its .module")]),
        (FROM_THE_START, APART, False, [("error", "wrap the model")]),
        (SAME, FROM_THE_START, False, [("error", "broadcast the weights")]),
        (FROM_THE_START, FROM_THE_START, False, [("note", "shards")]),
        (FROM_THE_START, AVERAGED, False, [("note", "averaged")]),
    ],
    ids=["equal", "weights averaged", "bypassed", "unwrapped", "other seeds", "shards", "local SGD"],
)
def test_two_ranks(gradients, weights, wrapped, expected):
    findings = list(compare([replica(rank, gradients, weights, wrapped) for rank in (0, 1)]))
    assert [finding.severity for finding in findings] == [severity for severity, _ in expected]
    assert all(words in finding.fix for finding, (_, words) in zip(findings, expected, strict=True))
