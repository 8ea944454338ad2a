import numpy as np

from gradtight.training.engine.draws import Draws
from gradtight.training.rng import set_states


def test_a_noted_numpy_state_replays_whatever_was_drawn_before_it():
    draws = Draws({"numpy": np.random})
    np.random.seed(0)
    for draw in (np.random.rand, tuple, tuple, np.random.randn, np.random.randn, np.random.randn, np.random.rand):
        states = draws.note()
        first = draw()
        set_states(draws.generators, states)
        assert draw() == first
