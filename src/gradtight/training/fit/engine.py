"""The public Engine: its steps, and the loop round them."""

from gradtight.training.engine.engine import BaseEngine
from gradtight.training.fit.fit import fit


class Engine(BaseEngine):
    __doc__ = BaseEngine.__doc__

    fit = fit
