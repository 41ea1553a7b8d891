"""Regressors around a torch module, a Keras model or a flax module.

`model` is the interface, `training` the one fit loop, and `adapter` what each backend supplies.
"""

from optiframe.approximators.ensemble import Ensemble
from optiframe.approximators.model import Approximator
from optiframe.approximators.mushroom import MushroomApproximator
from optiframe.approximators.training import History

__all__ = ["Approximator", "Ensemble", "History", "MushroomApproximator"]
