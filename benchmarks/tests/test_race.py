from benchmarks.race import Contender, race
from benchmarks.ways import TUNED


def test_contenders_take_every_turn_and_their_weights_are_compared():
    small = {"name": "small"}
    contenders = {"tuned": Contender(TUNED, small), "fit": Contender("Engine.fit", small)}
    tuned, fit = race(contenders, "cpu", turns=3, steps=2, together=True).values()
    assert len(tuned.seconds) == len(fit.seconds) == len(fit.resident) == 3
    assert fit.gap_to(tuned) is None
    assert any(fit.moves)
